"""Resolves a target and its draft model, checks them against each other, and loads them."""

import os
import weakref
from collections.abc import Callable
from contextlib import ExitStack

from localspec.config.forms import Form
from localspec.config.request import Request
from localspec.config.setup import Setup
from localspec.decoding.grammar import Matcher
from localspec.decoding.planner.padding import PaddedScorer
from localspec.decoding.protocols import Drafter
from localspec.engine.memory import get_free_memory, plan_context_size
from localspec.engine.model_runner import ModelRunner, VocabularyAdapter
from localspec.errors import ModelError
from localspec.plugin import DraftModel, find_drafters, find_grammars
from localspec.prompting.encoder import encode_prompt
from localspec.prompting.output_format import OutputFormat
from localspec.prompting.template import ChatTemplate
from localspec.runtime.library import GPU_INSTALL, list_gpus
from localspec.runtime.metadata import GGUFMetadata, read_metadata
from localspec.runtime.model import Model
from localspec.runtime.vocabulary import TokenDecoder
from localspec.store.fetch import fetch_model
from localspec.store.reference import ModelReference, parse_reference
from localspec.system.hardware import count_usable_cores
from localspec.system.progress import Progress

_LAYER_OVERHEAD_BYTES = 1e6
"""On a CPU, a layer's fixed costs take about as long as reading this many bytes of weights."""


def resolve_references(setup: Setup) -> tuple[ModelReference, ModelReference | None]:
    """The target and any draft model. Nothing is fetched."""
    target = parse_reference(os.fspath(setup.model))
    if setup.draft is None:
        return target, target.draft
    draft = os.fspath(setup.draft)
    return target, None if draft.lower() == "none" else parse_reference(draft)


def fetch_metadata(setup: Setup, progress: Progress) -> list[GGUFMetadata]:
    """Fetch the target and any draft model, and check that they share a vocabulary."""
    references = filter(None, resolve_references(setup))
    target, *drafts = (read_metadata(fetch_model(each, progress)) for each in references)
    for draft in drafts:
        require_same_vocabulary(target, draft)
    return [target, *drafts]


def require_same_vocabulary(target: GGUFMetadata, draft: GGUFMetadata) -> None:
    if not target.tokenizer.is_compatible(draft.tokenizer):
        raise ModelError(
            f"the draft's vocabulary differs from the target's: {draft.path.name} has "
            f"{draft.tokenizer}, but {target.path.name} has {target.tokenizer}"
        )


def list_setup_notices(setup: Setup, target: GGUFMetadata) -> list[str]:
    """The notices that don't need the models to be loaded."""
    notices = []
    if not list_gpus() and (setup.gpu_layers or setup.draft_gpu_layers):
        notices.append(f"this llama.cpp sees no GPU; for one, run {GPU_INSTALL}")
    if 0 < (trained := target.trained_context) < (setup.context or 0):
        notices.append(f"-c is past the {trained:,} tokens that the model was trained on")
    return notices


class LoadedModels:
    """The target and any draft model, each with a runner, and the target's template."""

    def __init__(self, setup: Setup, progress: Progress, *, scoring: bool = False) -> None:
        """`scoring` outputs logits for whole batches, and rounds as ggml's kernels do."""
        metadata = fetch_metadata(setup, progress)
        self.notices = list_setup_notices(setup, metadata[0])
        """Lines for the user about options that have no effect."""
        gpu_layer_counts = setup.gpu_layer_counts if list_gpus() else (0, 0)
        free_memory = get_free_memory(with_gpus=any(gpu_layer_counts))
        initial_size, self.max_context = plan_context_size(metadata, setup.context, free_memory)

        self.runners: list[ModelRunner] = []
        self._models: list[Model] = []
        self._grammar_compilers: dict[TokenDecoder, Callable[[Form], Matcher]] = {}
        with ExitStack() as on_failure:
            on_failure.callback(self.close)
            for model_metadata, gpu_layer_count in zip(metadata, gpu_layer_counts, strict=False):
                model = Model(
                    model_metadata,
                    setup.threads or count_usable_cores(),
                    gpu_layer_count,
                    tuned=setup.kernels == "auto",
                    keep_weights=setup.keep_weights,
                    like_ggml=scoring,
                )
                self._models.append(model)
            self._create_runners(initial_size, all_logits=scoring)
            self._disable_unsupported_speculation()
            self.template = ChatTemplate.from_tokenizer(self._models[0].tokenizer)
            on_failure.pop_all()

    @property
    def target(self) -> ModelRunner:
        if not self.runners:
            raise ModelError("the engine is closed")
        return self.runners[0]

    def get_draft_scorer(self) -> VocabularyAdapter | None:
        if len(self.runners) < 2:
            return None
        return VocabularyAdapter(self.runners[1], self.target.model.vocabulary.size)

    def create_drafters(self, *, allow_padding: bool) -> list[Drafter]:
        """Padding depends on timings, and changes the logits of a model that isn't bit-exact."""
        if self.target.max_chain_length == 0:
            return []
        if not (scorer := self.get_draft_scorer()):
            return find_drafters(None)
        target_cost, draft_cost = (
            model.metadata.size + _LAYER_OVERHEAD_BYTES * model.metadata.layer_count
            for model in self._models
        )
        pads = allow_padding and not self.runners[1].coverage.bit_exact
        draft = DraftModel(PaddedScorer(scorer) if pads else scorer, draft_cost / target_cost)
        return find_drafters(draft)

    def encode_prompt(self, request: Request) -> list[int]:
        trained_context = self.target.model.metadata.trained_context
        return encode_prompt(request, self.template, self.max_context, trained_context)

    def compile_grammar(self, output_format: OutputFormat) -> Matcher | None:
        """None if the output is unconstrained."""
        if not (form := output_format.build_form()):
            return None
        if (decoder := output_format.token_decoder) not in self._grammar_compilers:
            self._grammar_compilers[decoder] = find_grammars().compiler(decoder)
        return self._grammar_compilers[decoder](form)

    def close(self) -> None:
        self._grammar_compilers.clear()
        while self.runners:
            self.runners.pop().close()
        while self._models:
            self._models.pop().close()

    def close_on_collection(self, owner: object, close: Callable[[], None] | None = None) -> None:
        """Close when `owner` is collected. At exit, Metal aborts if a model is still on the GPU."""
        finalizer = weakref.finalize(owner, close or self.close)
        finalizer.atexit = any(model.offloaded for model in self._models)

    def _create_runners(self, initial_size: int, *, all_logits: bool) -> None:
        """A draft model's capacity ends at its trained context."""
        for index, model in enumerate(self._models):
            trained_context = model.metadata.trained_context if index else 0
            capacity = min(self.max_context, trained_context or self.max_context)
            runner = ModelRunner(model, capacity, initial_size=initial_size, all_logits=all_logits)
            self.runners.append(runner)

    def _disable_unsupported_speculation(self) -> None:
        """A draft model rolls back across several batches, which no recurrent state supports."""
        target, *drafts = self._models
        if self.target.max_chain_length == 0:
            cause = f"{target.metadata.path.name} has a recurrent state that can't be rolled back"
            self.notices.append(f"speculation is off: {cause}")
        elif drafts and drafts[0].recurrent:
            cause = f"{drafts[0].metadata.path.name} has a recurrent state, so it can't draft"
            self.notices.append(f"the draft model is off: {cause}")
        else:
            return
        if drafts:
            self.runners.pop().close()
            self._models.pop().close()
