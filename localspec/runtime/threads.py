"""Chooses the thread count of each pass from the CPU load of other processes.

ggml's threads meet at a barrier after every node, so a pass runs at the speed of its slowest
thread. One thread that shares its CPU with another process costs more than it contributes.
"""

import os
import time
from typing import NamedTuple

import psutil

from localspec.runtime.library import load_ggml_library

SAMPLE_INTERVAL = 0.2
"""The minimum seconds between samples. The system's CPU counters have a resolution of 10 ms."""

BUSY_THRESHOLD = 0.4
"""The load from which a CPU counts as occupied. A busy process that shares one gets 0.5."""

_OMP_PAUSE_SOFT = 1


class CpuSample(NamedTuple):
    timestamp: float
    cpu_count: int
    """The logical CPUs in this process's affinity mask."""
    external_seconds: float
    """The cumulative time that other processes ran on those CPUs, plus an arbitrary constant."""


def read_cpu_sample() -> CpuSample:
    process = psutil.Process()
    cpus = psutil.cpu_times(percpu=True)
    if hasattr(process, "cpu_affinity"):
        affinity = set(process.cpu_affinity())
        cpus = [cpu for index, cpu in enumerate(cpus) if index in affinity] or cpus
    busy_seconds = sum(cpu.user + cpu.system for cpu in cpus)
    if psutil.POSIX and process.nice() > 0:  # otherwise, niced processes yield to this one
        busy_seconds += sum(cpu.nice for cpu in cpus)
    return CpuSample(time.monotonic(), len(cpus), busy_seconds - time.process_time())


class LoadMonitor:
    """Measures the load between consecutive samples. The first interval covers loading a model."""

    def __init__(self) -> None:
        self.restart_measurement()

    def restart_measurement(self) -> None:
        self._sample = read_cpu_sample()
        self._busy_cpu_count = 0

    def select_thread_count(self, max_threads: int) -> int:
        """`max_threads` on an idle machine, and otherwise at most one for each unoccupied CPU."""
        if time.monotonic() - (previous := self._sample).timestamp >= SAMPLE_INTERVAL:
            self._sample = sample = read_cpu_sample()
            elapsed = sample.timestamp - previous.timestamp
            load = (sample.external_seconds - previous.external_seconds) / elapsed
            self._busy_cpu_count = max(int(load + 1 - BUSY_THRESHOLD), 0)
        if not self._busy_cpu_count:
            return max_threads
        return min(max(self._sample.cpu_count - self._busy_cpu_count, 1), max_threads)


def _stop_openmp_workers() -> None:
    """A forked child inherits OpenMP's pool but not its threads, and would wait on them forever."""
    if pause := getattr(load_ggml_library("ggml-cpu"), "omp_pause_resource_all", None):
        pause(_OMP_PAUSE_SOFT)


load_monitor = LoadMonitor()

if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=_stop_openmp_workers, after_in_child=load_monitor.restart_measurement
    )
