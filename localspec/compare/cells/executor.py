"""The `Cell` base class, and the executor that runs cells locally or in a Ray worker."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from typing import Any, ClassVar

from localspec.config.setup import Setup
from localspec.evaluation.evaluator import Evaluator
from localspec.system.files import acquire_file_lock
from localspec.system.paths import get_home_directory
from localspec.system.progress import Progress, ignore_progress

PREFILL_COST_RATIO = 0.1
"""The approximate cost of prefilling a token, relative to generating one."""


class Cell[Outcome](ABC):
    """A dataclass whose `repr` is its cache key, and so must contain every input."""

    outcome_type: ClassVar[Any]
    """The return type of `run_measurement`."""

    @property
    @abstractmethod
    def title(self) -> str: ...

    @property
    @abstractmethod
    def estimated_work(self) -> float:
        """The approximate bytes of weights read, for estimating the remaining time."""

    @abstractmethod
    def run_measurement(self, executor: CellExecutor) -> Outcome: ...


class CellExecutor(Evaluator):
    def __init__(self, setup: Setup, progress: Progress = ignore_progress) -> None:
        super().__init__(setup)
        self._progress = progress
        self._title = ""
        self._shared: tuple[object, Any] | None = None
        self._cleanup = ExitStack()

    def run_cell[Outcome](self, cell: Cell[Outcome]) -> Outcome:
        """A host-wide lock serializes cells, so that timings never share cores."""
        get_home_directory().mkdir(parents=True, exist_ok=True)
        on_wait = partial(self._progress, "Waiting for another comparison on this machine", 0.0)
        with acquire_file_lock(get_home_directory() / f"compare-{self.host.name}.lock", on_wait):
            self._title = cell.title
            self.report_progress(0.0)
            return cell.run_measurement(self)

    def report_progress(self, fraction: float) -> None:
        self._progress(self._title, fraction)

    def get_shared_resource[Resource](
        self, key: object, create: Callable[[ExitStack], Resource]
    ) -> Resource:
        """Cache one resource for consecutive cells. Another `key`, or `close`, releases it."""
        if self._shared is None or self._shared[0] != key:
            self.close()
            self._shared = key, create(self._cleanup)
        resource: Resource = self._shared[1]
        return resource

    def close(self) -> None:
        self._shared = None
        self._cleanup.close()
