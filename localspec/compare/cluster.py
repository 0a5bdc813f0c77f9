"""Runs cells on a Ray cluster, with one worker per node that reserves all of its cores."""

import logging
import socket
import sys
from collections import Counter, deque
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, redirect_stdout
from dataclasses import dataclass, field, replace
from typing import Any
from urllib.parse import urlsplit

import ray
from ray.exceptions import RayError, RayTaskError
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from localspec.compare.cells.executor import Cell, CellExecutor
from localspec.compare.plan import CellGroup
from localspec.config.setup import Setup
from localspec.errors import LocalspecError
from localspec.evaluation.fingerprint import compute_source_digest
from localspec.system.hardware import count_usable_cores
from localspec.system.progress import Progress

MAX_ATTEMPTS = 3
"""After this many workers die on one cell, that cell is assumed to be the cause."""


class _RayWorker:
    def __init__(self, setup: Setup, core_count: int) -> None:
        self._executor = CellExecutor(
            replace(setup, threads=setup.threads or min(core_count, count_usable_cores()))
        )

    def get_source_digest(self) -> str:
        return compute_source_digest()

    def run_cell(self, cell: Cell[Any], ends_group: bool) -> Any:
        outcome = self._executor.run_cell(cell)
        if ends_group:
            self._executor.close()
        return outcome


@dataclass
class _WorkerState:
    """A node's worker and its pending call, if any: the startup check, or `cells[0]`."""

    worker: Any
    call: Any
    cells: CellGroup = field(default_factory=list)


@contextmanager
def connect_cluster(address: str) -> Iterator[RayBackend]:
    with redirect_stdout(sys.stderr):  # Ray logs to stdout, which carries the results
        try:
            if (url := urlsplit(address if "//" in address else f"//{address}")).port:
                # ray.init would retry an unreachable address for many minutes.
                socket.create_connection((url.hostname, url.port), timeout=10).close()
            ray.init(address, logging_level=logging.CRITICAL, log_to_driver=False)
        except (OSError, ValueError, RuntimeError, RayError) as error:
            cause = str(error).strip().partition("\n")[0]
            raise LocalspecError(f"can't reach Ray at {address}: {cause}") from error
        try:
            yield RayBackend()
        finally:
            ray.shutdown()


class RayBackend:
    """An ExecutionBackend. The unfinished cells of a dead worker are rescheduled."""

    def __init__(self) -> None:
        self._workers: dict[str, _WorkerState] = {}
        self._failure_counts: Counter[object] = Counter()

    def __call__(
        self, groups: Sequence[CellGroup], setup: Setup, progress: Progress
    ) -> Iterator[tuple[Cell[Any], Any]]:
        pending_groups = deque(list(group) for group in groups)
        while pending_groups or any(state.cells for state in self._workers.values()):
            self._start_workers(setup)
            for state in self._workers.values():
                if not state.call and (state.cells or pending_groups):
                    state.cells = state.cells or pending_groups.popleft()
                    state.call = state.worker.run_cell.remote(state.cells[0], len(state.cells) == 1)
            titles = [state.cells[0].title for state in self._workers.values() if state.cells]
            progress("; ".join(titles) or "Waiting for a node with all its cores free", 0.0)
            calls = {state.call: node for node, state in self._workers.items() if state.call}
            for call in ray.wait(list(calls), timeout=1)[0]:
                yield from self._collect_outcome(calls[call], pending_groups)

    def _start_workers(self, setup: Setup) -> None:
        """Nodes may join at any time."""
        for node in ray.nodes():  # type: ignore[no-untyped-call]
            core_count = int(node["Resources"].get("CPU", 0))
            node_id = node["NodeID"]
            if node["Alive"] and core_count and node_id not in self._workers:
                worker = ray.remote(_RayWorker).options(
                    num_cpus=core_count,
                    num_gpus=node["Resources"].get("GPU", 0),
                    scheduling_strategy=NodeAffinitySchedulingStrategy(node_id, soft=False),
                )
                actor: Any = worker.remote(setup, core_count)
                self._workers[node_id] = _WorkerState(actor, actor.get_source_digest.remote())
        if not self._workers:
            raise LocalspecError("the Ray cluster has no live node with a CPU")

    def _collect_outcome(
        self, node: str, pending_groups: deque[CellGroup]
    ) -> Iterator[tuple[Cell[Any], Any]]:
        state = self._workers[node]
        try:
            outcome = ray.get(state.call)
            state.call = None
        except RayTaskError as error:
            raise LocalspecError(f"on a Ray worker: {error.cause}") from error
        except RayError as error:
            del self._workers[node]
            failure_key = state.cells[0] if state.cells else node
            self._failure_counts[failure_key] += 1
            if self._failure_counts[failure_key] >= MAX_ATTEMPTS and (
                state.cells or _is_alive(node)
            ):
                cause = str(error).strip().splitlines()[-1]
                raise LocalspecError(f"a Ray worker died {MAX_ATTEMPTS} times: {cause}") from error
            pending_groups.extendleft([state.cells] if state.cells else [])
            return
        if state.cells:
            yield state.cells.pop(0), outcome
        elif outcome != compute_source_digest():
            raise LocalspecError(
                f"Ray node {node[:12]} has other code than this machine; install the same "
                "localspec, plugins and llama-cpp-python on every node"
            )


def _is_alive(node_id: str) -> bool:
    return any(node["Alive"] for node in ray.nodes() if node["NodeID"] == node_id)  # type: ignore[no-untyped-call]
