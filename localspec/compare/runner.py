"""Runs a plan: skips cached cells, runs the others, and saves each outcome as it arrives."""

import hashlib
import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing, nullcontext
from dataclasses import dataclass, replace
from time import monotonic
from typing import Any

from localspec.compare.cells.answer_loss import AnswerLossCell
from localspec.compare.cells.executor import Cell, CellExecutor
from localspec.compare.eta import ETAEstimator
from localspec.compare.plan import CellGroup, ComparisonPlan
from localspec.compare.recommendation import RecommendationLimits, add_recommendation
from localspec.compare.report import can_plot, render_comparison
from localspec.compare.results import AnswerSample, Comparison
from localspec.compare.storage import save_comparison
from localspec.compare.summary.comparison import ComparisonBuilder
from localspec.config.setup import Setup
from localspec.evaluation.evaluator import describe_local_host
from localspec.evaluation.fingerprint import compute_build_digest
from localspec.evaluation.output_directory import EXPORT_FORMATS, OutputDirectory
from localspec.system.files import write_text
from localspec.system.progress import Progress

MAX_SUMMARY_TIME_FRACTION = 0.05
"""The maximum fraction of the time spent rewriting partial results."""

type ExecutionBackend = Callable[
    [Sequence[CellGroup], Setup, Progress], Iterator[tuple[Cell[Any], Any]]
]
"""Runs groups of cells, and yields each cell with its outcome."""


@dataclass(frozen=True)
class ComparisonStatus:
    task: str
    fraction: float
    remaining_seconds: float | None


def run_locally(
    groups: Sequence[CellGroup], setup: Setup, progress: Progress
) -> Iterator[tuple[Cell[Any], Any]]:
    for group in groups:
        with closing(CellExecutor(setup, progress)) as executor:
            for cell in group:
                yield cell, executor.run_cell(cell)


class ComparisonRunner:
    def __init__(
        self,
        plan: ComparisonPlan,
        limits: RecommendationLimits,
        backend: ExecutionBackend = run_locally,
    ) -> None:
        self._plan = plan
        self._limits = limits
        self._backend = backend
        self._outcomes: dict[Cell[Any], Any] = {}
        self._eta = ETAEstimator()
        self._next_summary_time = 0.0
        setup = replace(plan.grid.setup, model="", draft=None)
        host = (
            replace(describe_local_host(setup.threads), name="")
            if backend is run_locally
            else "a cluster"
        )
        forced_isa = os.environ.get("LOCALSPEC_ISA")
        self._environment_key = repr((compute_build_digest(), setup, host, forced_isa))
        cells = [self._compute_cell_key(cell) for group in plan.groups for cell in group]
        answers = [prompt.expected for prompt in plan.prompts]
        options = (
            sorted(plan.grid.measured_parts),
            plan.grid.rules,
            plan.grid.temps,
            plan.models.reference,
        )
        self.run_id = _hash_repr((cells, answers, options))[:12]
        self.reused_cell_count = 0
        """The number of cells that were loaded from the cache."""

    def run_comparison(
        self, directory: OutputDirectory | None, on_status: Callable[[ComparisonStatus], None]
    ) -> tuple[Comparison, list[AnswerSample]]:
        """If `directory` is None, nothing is saved."""
        with directory.lock_for_run(self.run_id) if directory else nullcontext():
            self._eta.set_expected_work(AnswerLossCell, self._plan.estimated_loss_work)
            self._run_groups(self._plan.groups, directory, on_status)
            self._run_groups(self._plan.build_loss_groups(self._outcomes), directory, on_status)
            comparison, samples = self._summarize_outcomes(directory, complete=True)
            for name, format in EXPORT_FORMATS.items():
                if directory and (format != "html" or can_plot()):
                    write_text(
                        directory.path / name,
                        render_comparison(format, comparison, lambda: samples),
                    )
            return comparison, samples

    def _run_groups(
        self,
        groups: list[CellGroup],
        directory: OutputDirectory | None,
        on_status: Callable[[ComparisonStatus], None],
    ) -> None:
        def report_progress(task: str, fraction: float) -> None:
            on_status(
                ComparisonStatus(
                    task, self._eta.estimate_progress(), self._eta.estimate_remaining_seconds()
                )
            )

        for cell in (cell for group in groups for cell in group):
            if (
                directory
                and (
                    outcome := directory.load_cell(self._compute_cell_key(cell), cell.outcome_type)
                )
                is not None
            ):
                self._outcomes[cell] = outcome
                self.reused_cell_count += 1
        groups = [[cell for cell in group if cell not in self._outcomes] for group in groups]
        if not (groups := list(filter(None, groups))):
            return
        self._eta.add_cells(cell for group in groups for cell in group)
        for cell, outcome in self._backend(groups, self._plan.grid.setup, report_progress):
            self._outcomes[cell] = outcome
            if directory:
                directory.save_cell(self._compute_cell_key(cell), cell.outcome_type, outcome)
                if (start_time := monotonic()) > self._next_summary_time:
                    self._summarize_outcomes(directory, complete=False)
                    self._next_summary_time = (
                        start_time + (monotonic() - start_time) / MAX_SUMMARY_TIME_FRACTION
                    )
            self._eta.record_finished(cell)

    def _summarize_outcomes(
        self, directory: OutputDirectory | None, *, complete: bool
    ) -> tuple[Comparison, list[AnswerSample]]:
        summary = ComparisonBuilder(self._plan, self._outcomes)
        comparison = add_recommendation(
            summary.build_comparison(self.run_id, complete=complete), self._limits
        )
        samples = list(summary.build_samples())
        if directory:
            save_comparison(directory, comparison, samples)
        return comparison, samples

    def _compute_cell_key(self, cell: Cell[Any]) -> str:
        return _hash_repr((self._environment_key, cell))[:24]


def _hash_repr(value: object) -> str:
    return hashlib.sha256(ascii(value).encode()).hexdigest()
