"""Builds the rows of the tool-call table."""

from collections import defaultdict

from localspec.compare.cells.tools import ToolCell, ToolVariant
from localspec.compare.plan import ComparisonPlan
from localspec.compare.results import ToolRow
from localspec.compare.summary.result_index import CellOutcomes
from localspec.evaluation.tool_metrics import ToolOutcome, compute_tool_metrics


def build_tool_rows(plan: ComparisonPlan, cell_outcomes: CellOutcomes) -> list[ToolRow]:
    runs: dict[tuple[bool, str, ToolVariant], dict[int, ToolOutcome | None]] = defaultdict(dict)
    for cell in (cell for group in plan.groups for cell in group if cell in cell_outcomes):
        if isinstance(cell, ToolCell):
            for case, outcomes in zip(cell.cases, cell_outcomes[cell], strict=True):
                for variant, outcome in zip(cell.variants, outcomes, strict=True):
                    runs[cell.is_noise_floor, cell.model.label, variant][case.number] = outcome
    first_reference_key = next((key for key in runs if key[0]), None)
    reference = runs.pop(first_reference_key) if first_reference_key else {}
    return [
        ToolRow(
            quant,
            variant.rule,
            variant.constrained,
            is_noise_floor,
            compute_tool_metrics([*run.values()], [*map(reference.get, run)]),
        )
        for (is_noise_floor, quant, variant), run in runs.items()
    ]
