"""The thread count follows the load of other processes."""

import os
import subprocess
import sys
from dataclasses import replace

import llama_cpp
import pytest

from localspec import Engine, Request, Sampling, Setup
from localspec.runtime import SPIN_COUNT, context, threads
from localspec.runtime.threads import CpuSample, LoadMonitor


def create_monitor(monkeypatch, cpu_count, loads):
    """A monitor whose successive intervals of one second have these external `loads`."""
    samples = (CpuSample(n, cpu_count, sum(loads[:n])) for n in range(len(loads) + 1))
    monkeypatch.setattr(threads, "read_cpu_sample", lambda: next(samples))
    monkeypatch.setattr(threads, "SAMPLE_INTERVAL", float("-inf"))
    return LoadMonitor()


@pytest.mark.parametrize(
    ("cpu_count", "max_threads", "loads", "expected"),
    [
        (2, 2, [0, 0.2, 0.5, 1, 2, 0.1], [2, 2, 1, 1, 1, 2]),
        (16, 16, [0.5, 3, 16, -0.3], [15, 13, 1, 16]),
        (16, 8, [1, 8, 10], [8, 8, 6]),  # two hardware threads on each core
        (2, 32, [0, 1], [32, 1]),
    ],
)
def test_each_busy_cpu_removes_a_thread(monkeypatch, cpu_count, max_threads, loads, expected):
    monitor = create_monitor(monkeypatch, cpu_count, loads)
    assert [monitor.select_thread_count(max_threads) for _ in loads] == expected


@pytest.mark.parametrize("kernel_choice", ["auto", "ggml"])
def test_a_changing_thread_count_changes_no_logprob(tiny_model, monkeypatch, kernel_choice):
    request = Request("hello " * 100, 30, Sampling(seed=1), max_draft=0, odds=True)
    thread_counts = []
    set_thread_count = llama_cpp.llama_set_n_threads

    def record_thread_count(handle, count, batch_count):
        thread_counts.append(count)
        set_thread_count(handle, count, batch_count)

    def generate_tokens(loads):
        monkeypatch.setattr(context, "load_monitor", create_monitor(monkeypatch, 4, loads))
        *pieces, _ = engine.stream(replace(request, cache_prompt=False))
        return [piece.token for piece in pieces]

    monkeypatch.setattr(llama_cpp, "llama_set_n_threads", record_thread_count)
    setup = Setup(tiny_model(context=1024), threads=4, gpu_layers=0, kernels=kernel_choice)
    with Engine(setup) as engine:
        assert generate_tokens([0] * 99) == generate_tokens([3, 1, 0] * 33)
    assert set(thread_counts) == {1, 3, 4}


@pytest.mark.skipif(sys.platform != "linux", reason="only libgomp reports its settings")
@pytest.mark.parametrize("module", ["localspec.engine", "localspec.dropin"])
def test_openmp_spins_briefly_and_the_environment_is_unchanged(module):
    environment = os.environ | {"OMP_DISPLAY_ENV": "verbose"}
    del environment["OMP_WAIT_POLICY"]
    script = f"import os, {module}; print(os.environ.get('GOMP_SPINCOUNT'))"
    process = subprocess.run(
        [sys.executable, "-c", script], env=environment, capture_output=True, text=True
    )
    assert process.stdout == "None\n"
    if "GOMP_SPINCOUNT" not in process.stderr:
        pytest.skip("llama.cpp was built without libgomp")
    assert f"GOMP_SPINCOUNT = '{SPIN_COUNT}'" in process.stderr
