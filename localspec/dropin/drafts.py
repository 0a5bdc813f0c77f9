"""localspec's drafters, for llama-cpp-python's own decoding loop."""

import os
from collections.abc import Sequence
from typing import Any, override

import numpy as np
from llama_cpp.llama_speculative import LlamaDraftModel
from numpy.typing import NDArray

from localspec.config.sampling import MAX_DRAFT, Sampling
from localspec.config.setup import Setup
from localspec.decoding.planner.calibration import AcceptanceEstimator, Proposals
from localspec.decoding.protocols import Guess, Path
from localspec.decoding.sampling import Logits, Sampler
from localspec.engine.loading import LoadedModels, fetch_metadata
from localspec.engine.model_runner import VocabularyAdapter
from localspec.errors import UsageError
from localspec.plugin import DraftModel, find_drafters, find_rule
from localspec.system.progress import ignore_progress


class Drafts(LlamaDraftModel):
    """Extends a chain of draft tokens while its path probability is at least `least_chance`."""

    def __init__(
        self,
        target: str | os.PathLike[str] | None = None,
        draft: str | os.PathLike[str] | None = None,
        *,
        least_chance: float = 0.6,
        max_draft: int = 15,
    ) -> None:
        """Without `draft`, only model-free drafters run. `target` is for the vocabulary check."""
        if not 0 <= max_draft <= MAX_DRAFT:
            raise UsageError(f"max_draft must be between 0 and {MAX_DRAFT}, not {max_draft}")
        self._min_path_probability = least_chance
        self._max_draft = max_draft
        model = None if draft in (None, "none") else self._load_draft_model(target, draft)
        self._drafters = find_drafters(model)
        self._estimator = AcceptanceEstimator(
            [drafter.name for drafter in self._drafters if not drafter.cost],
            [drafter.name for drafter in self._drafters if drafter.cost],
        )
        self._greedy_sampler = Sampler(Sampling(temp=0))
        self._exact_rule = find_rule("exact")
        self._previous_tokens: list[int] = []
        """The previous call's input, followed by its draft tokens."""
        self._previous_input_length = 0
        self._previous_proposals: list[Proposals] = []
        """One for each position after that input."""

    @override
    def __call__(self, input_ids: NDArray[np.intc], /, **options: Any) -> NDArray[np.intc]:
        tokens = input_ids.tolist()
        self._record_outcomes(tokens)
        path: Path = ()
        path_probability = 1.0
        proposals: list[Proposals] = []
        while len(path) < self._max_draft:
            proposals.append(self._collect_proposals(tokens, path))
            probabilities = self._estimator.estimate_probabilities(proposals[-1])
            if not probabilities:
                break
            token = max(probabilities, key=probabilities.__getitem__)
            path_probability *= probabilities[token]
            if path_probability < self._min_path_probability:
                break
            path += (token,)
        self._previous_tokens = [*tokens, *path]
        self._previous_input_length = len(tokens)
        self._previous_proposals = proposals
        return np.array(path, np.intc)

    def _collect_proposals(self, tokens: list[int], path: Path) -> Proposals:
        return {
            drafter.name: drafter.guess(tokens, [path], self._propose_tokens)[0]
            for drafter in self._drafters
            if len(tokens) + len(path) < drafter.capacity
        }

    def _record_outcomes(self, tokens: list[int]) -> None:
        """Calibrate on the previous call's proposals, up to the first rejected one."""
        positions = range(self._previous_input_length, len(tokens))
        for position, proposals in zip(positions, self._previous_proposals, strict=False):
            if tokens[:position] == self._previous_tokens[:position]:
                self._estimator.record_outcome(proposals, tokens[position])

    def _propose_tokens(self, logits: Logits, prefix: Sequence[int]) -> Sequence[Guess]:
        return self._exact_rule.propose(self._greedy_sampler.create_row(logits, prefix))

    def _load_draft_model(self, target: Any, draft: Any) -> DraftModel:
        if target is None:
            raise UsageError("draft requires target, to check that their vocabularies match")
        target_metadata, draft_metadata = fetch_metadata(Setup(target, draft), ignore_progress)
        models = LoadedModels(Setup(draft_metadata.path, "none"), ignore_progress)
        models.close_on_collection(self)
        if models.target.model.recurrent:
            raise UsageError(f"{draft_metadata.path.name} has a recurrent state, so it can't draft")
        return DraftModel(
            VocabularyAdapter(models.target, target_metadata.tokenizer.size),
            draft_metadata.size / target_metadata.size,
        )
