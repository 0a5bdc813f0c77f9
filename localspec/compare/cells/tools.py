"""Runs tool cases on one quant: under each rule, with and without constrained calls."""

from dataclasses import dataclass
from typing import override

from localspec.compare.cells.executor import PREFILL_COST_RATIO, Cell, CellExecutor
from localspec.evaluation.model_set import ModelFile
from localspec.evaluation.tool_metrics import ToolCase, ToolOutcome

TYPICAL_PROMPT_LENGTH = 300
TYPICAL_ANSWER_LENGTH = 40


@dataclass(frozen=True)
class ToolVariant:
    rule: str
    constrained: bool
    seed: int


@dataclass(frozen=True, eq=False)
class ToolCell(Cell[list[list[ToolOutcome | None]]]):
    """Its outcome is indexed by case, and then by variant."""

    model: ModelFile
    draft: ModelFile | None
    variants: tuple[ToolVariant, ...]
    cases: tuple[ToolCase, ...]
    is_noise_floor: bool = False
    """Whether the variants are the reference's two runs, which give the noise floor."""
    outcome_type = list[list[ToolOutcome | None]]

    @property
    @override
    def title(self) -> str:
        return f"{self.model.label} is offered tools, from case {self.cases[0].number} on"

    @property
    @override
    def estimated_work(self) -> float:
        passes = (
            PREFILL_COST_RATIO * TYPICAL_PROMPT_LENGTH
            + len(self.variants) * TYPICAL_ANSWER_LENGTH / 2
        )
        return passes * len(self.cases) * self.model.metadata.size

    @override
    def run_measurement(self, executor: CellExecutor) -> list[list[ToolOutcome | None]]:
        outcomes = []
        with executor.load_engine(self.model, self.draft) as engine:
            for case in self.cases:
                outcomes.append(
                    [
                        case.run_on_engine(
                            engine, variant.seed, variant.rule, constrained=variant.constrained
                        )
                        for variant in self.variants
                    ]
                )
                executor.report_progress(len(outcomes) / len(self.cases))
        return outcomes
