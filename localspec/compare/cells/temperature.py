"""Measures speed and the draft-target distance for one prompt at each temperature."""

from dataclasses import dataclass
from typing import override

import numpy as np

from localspec.compare.cells.answers import GeneratedAnswer, PromptOptions, generate_answer, warm_up
from localspec.compare.cells.executor import Cell, CellExecutor
from localspec.compare.prompts import EvaluationPrompt
from localspec.config.request import Request
from localspec.config.sampling import Sampling
from localspec.decoding.sampling import Sampler
from localspec.engine.engine import Engine
from localspec.evaluation.evaluator import HostInfo
from localspec.evaluation.model_set import ModelFile


@dataclass(frozen=True)
class TemperatureTrial:
    host: HostInfo
    answer: GeneratedAnswer
    d_lk: list[float]
    """D_LK at each position of the answer; empty without a draft model."""


@dataclass(frozen=True, eq=False)
class TemperatureCell(Cell[list[TemperatureTrial]]):
    model: ModelFile
    draft: ModelFile | None
    samplings: tuple[Sampling, ...]
    options: PromptOptions
    prompt: EvaluationPrompt
    outcome_type = list[TemperatureTrial]

    @property
    @override
    def title(self) -> str:
        return f"{self.model.label} answers prompt {self.prompt.number} at each temperature"

    @property
    @override
    def estimated_work(self) -> float:
        return len(self.samplings) * self.options.max_tokens * self.model.metadata.size

    @override
    def run_measurement(self, executor: CellExecutor) -> list[TemperatureTrial]:
        trials: dict[int, TemperatureTrial] = {}
        order = np.random.default_rng(self.prompt.number).permutation(len(self.samplings))
        with executor.load_engine(self.model, self.draft) as engine:
            warm_up(engine)
            for index in order.tolist():
                request = self.options.build_request(self.prompt, self.samplings[index])
                generated = generate_answer(engine, request, self.prompt.number, request.accept)
                distances = (
                    _compute_d_lk(engine, request, generated.ids) if engine.has_draft else []
                )
                trials[index] = TemperatureTrial(executor.host, generated, distances)
                executor.report_progress(len(trials) / len(order))
        return [trials[index] for index in sorted(trials)]


def _compute_d_lk(engine: Engine, request: Request, generated: list[int]) -> list[float]:
    """1 - sum(min(p, q)) of the two sampling distributions (Leviathan et al., Lemma 3.3).

    By their Theorem 3.5, it is the probability that rejection sampling rejects one draft token.
    """
    prompt = engine.encode(request)
    sampler = Sampler(request.sampling)
    distances = []
    tokens = prompt + generated[:-1]
    model_logits = (engine.read(tokens, len(prompt) - 1, draft=draft) for draft in (False, True))
    for index, logits_pair in enumerate(zip(*model_logits, strict=True)):
        p, q = (
            sampler.create_row(logits, tokens[: len(prompt) + index]).distribution
            for logits in logits_pair
        )
        distances.append(max(1 - float(np.minimum(p, q).sum()), 0.0))
    return distances
