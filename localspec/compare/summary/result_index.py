"""Indexes the outcomes of a plan's finished cells by row."""

from collections import defaultdict
from collections.abc import Mapping
from typing import Any

from localspec.compare.cells.answer_loss import AnswerLossCell
from localspec.compare.cells.answers import (
    PLAIN,
    AnswerCell,
    GeneratedAnswer,
    GenerationRun,
    preserves_text,
)
from localspec.compare.cells.executor import Cell
from localspec.compare.cells.temperature import TemperatureCell, TemperatureTrial
from localspec.compare.cells.text import TextCell
from localspec.compare.divergence import ChunkScores
from localspec.compare.grading import is_correct
from localspec.compare.plan import ComparisonPlan
from localspec.compare.summary.answers import GradedAnswer
from localspec.evaluation.evaluator import HostInfo
from localspec.evaluation.model_set import ModelFile

type CellOutcomes = Mapping[Cell[Any], Any]
"""The outcome of each finished cell."""

type RowKey = tuple[ModelFile, ModelFile | None, float]
"""A quant, a draft and a temperature."""


class ResultIndex:
    def __init__(self, plan: ComparisonPlan, outcomes: CellOutcomes) -> None:
        self._plan = plan
        self._prompts = {prompt.number: prompt for prompt in plan.prompts}
        self._answers: dict[RowKey, list[GeneratedAnswer]] = defaultdict(list)
        self._losses = {
            answer: loss
            for cell, losses in outcomes.items()
            if isinstance(cell, AnswerLossCell)
            for answer, loss in zip(cell.answers, losses, strict=True)
        }
        self.scores: dict[ModelFile, dict[int, ChunkScores]] = defaultdict(dict)
        self.timed_runs: dict[RowKey, list[GenerationRun]] = defaultdict(list)
        self.sweep: list[tuple[TemperatureCell, list[TemperatureTrial]]] = []
        self.kernels: dict[ModelFile, set[str]] = defaultdict(set)
        self.hosts: set[HostInfo] = set()
        self.notices: list[str] = []
        for cell in (cell for group in plan.groups for cell in group if cell in outcomes):
            self._add_outcome(cell, outcomes[cell])

    def get_graded_answers(self, key: RowKey, rule: str) -> dict[int, GradedAnswer]:
        """A row's answers. A text-preserving rule uses plain decoding's, because on kernels that
        are not bit-exact its own would depend on timings."""
        source_rule = PLAIN if preserves_text(rule) else rule
        return {
            a.prompt: self._grade_answer(a) for a in self._answers[key] if a.rule == source_rule
        }

    def get_reference_answers(self, temp: float) -> dict[int, GradedAnswer]:
        model = self._plan.models.reference
        keys = (key for key in self._answers if (key[0], key[2]) == (model, temp))
        return {
            p: graded
            for key in list(keys)
            for p, graded in self.get_graded_answers(key, PLAIN).items()
        }

    def _grade_answer(self, answer: GeneratedAnswer) -> GradedAnswer:
        prompt = self._prompts[answer.prompt]
        correct = (
            is_correct(answer.text, prompt.expected, prompt.choices) if prompt.expected else None
        )
        loss = self._losses.get(self._plan.pair_with_prompt(answer.prompt, answer.ids))
        return GradedAnswer(answer, correct, loss)

    def _add_outcome(self, cell: Cell[Any], outcome: Any) -> None:
        if isinstance(cell, TextCell):
            self.scores[cell.model].update(enumerate(outcome.chunks, cell.start))
            self.kernels[cell.model].add(outcome.kernels)
        elif isinstance(cell, TemperatureCell):
            self.sweep.append((cell, outcome))
            self.hosts |= {trial.host for trial in outcome}
        elif isinstance(cell, AnswerCell):
            key = cell.model, cell.draft, cell.sampling.temp
            self.kernels[cell.model].add(outcome.kernels)
            self.notices += outcome.notices
            if not cell.repeat:
                self._answers[key] += outcome.answers
            if cell.repeat is not None:
                self.timed_runs[key].append(outcome)
                self.hosts.add(outcome.host)
