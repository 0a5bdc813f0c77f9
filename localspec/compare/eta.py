"""Estimates a comparison's progress and remaining time."""

from collections import Counter
from collections.abc import Iterable
from time import monotonic
from typing import Any

from localspec.compare.cells.executor import Cell


class ETAEstimator:
    """Learns the seconds per unit of work of each cell type, as cells finish."""

    def __init__(self) -> None:
        self._remaining_work: dict[type, float] = {}
        self._finished_work: dict[type, float] = {}
        self._elapsed_seconds: dict[type, float] = {}
        self._start_time = self._last_finish_time = monotonic()

    def set_expected_work(self, cell_type: type, work: float) -> None:
        self._remaining_work[cell_type] = work

    def add_cells(self, cells: Iterable[Cell[Any]]) -> None:
        totals: Counter[type] = Counter()
        for cell in cells:
            totals[type(cell)] += round(cell.estimated_work)
        self._remaining_work |= totals

    def record_finished(self, cell: Cell[Any]) -> None:
        cell_type = type(cell)
        now = monotonic()
        self._remaining_work[cell_type] = max(
            self._remaining_work[cell_type] - cell.estimated_work, 0
        )
        self._finished_work[cell_type] = self._finished_work.get(cell_type, 0) + cell.estimated_work
        self._elapsed_seconds[cell_type] = (
            self._elapsed_seconds.get(cell_type, 0) + now - self._last_finish_time
        )
        self._last_finish_time = now

    def estimate_remaining_seconds(self) -> float | None:
        if not self._finished_work:
            return None
        mean_seconds_per_work = sum(self._elapsed_seconds.values()) / sum(
            self._finished_work.values()
        )
        seconds_per_work = {
            cell_type: self._elapsed_seconds[cell_type] / work
            for cell_type, work in self._finished_work.items()
        }
        total_seconds = sum(
            work * seconds_per_work.get(cell_type, mean_seconds_per_work)
            for cell_type, work in self._remaining_work.items()
        )
        return max(total_seconds - (monotonic() - self._last_finish_time), 0)

    def estimate_progress(self) -> float:
        elapsed = monotonic() - self._start_time
        remaining = self.estimate_remaining_seconds()
        return 0.0 if remaining is None else elapsed / (elapsed + remaining)
