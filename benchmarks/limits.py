"""The target's forward passes against this machine's peak memory bandwidth and arithmetic rate.

The peaks are measured between the passes, by minimal loops in the kernel language.
"""

import argparse
import sys
import tempfile
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from ctypes import CFUNCTYPE, c_int64, c_void_p
from functools import partial
from pathlib import Path
from time import perf_counter, sleep

import numpy as np
from common import run_localspec

from localspec.engine.model_runner import ModelRunner
from localspec.runtime.metadata import read_metadata
from localspec.runtime.model import Model
from localspec.system.hardware import count_usable_cores
from localspec_cpu.codegen.compiler import build_module, get_host_features
from localspec_cpu.codegen.isa import Isa, list_supported_isas
from localspec_cpu.codegen.language import FunctionBuilder, Variable, Vector, i32, i64, ptr
from localspec_cpu.ggml.weight_cache import allocate_aligned

BUFFER_BYTES = 1 << 30
DOT_ITERATIONS = 10**7
ACCUMULATOR_COUNT = 12
PROMPT_LENGTH = 256
BATCH_SIZES = 1, 4, 8, 16, 32


def emit_loops(module, isa: Isa) -> None:
    int_vector = Vector(i32, isa.lane_count)
    with FunctionBuilder(module, "read", ptr, i64) as fn:
        data, size = fn.arguments
        total = Variable(data.load_as(int_vector))
        for offset in fn.emit_for(0, size, 64):
            (data + offset + 4096).prefetch_line()
            total.value += (data + offset).load_as(int_vector)
        data.store_value(total.value)
    with FunctionBuilder(module, "multiply", ptr, i64) as fn:
        data, count = fn.arguments
        x = data.load_as(int_vector)
        accumulators = [
            Variable((data + 64 * n).load_as(int_vector)) for n in range(ACCUMULATOR_COUNT)
        ]
        for _ in fn.emit_for(0, count):
            for accumulator in accumulators:
                accumulator.value = isa.accumulate_int8_dot(accumulator.value, x, x)
        for n, accumulator in enumerate(accumulators):
            (data + 64 * n).store_value(accumulator.value)


def measure_seconds(function: Callable[[], object]) -> float:
    start_time = perf_counter()
    function()
    return perf_counter() - start_time


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="smollm2-1.7b")
    parser.add_argument("--quants", default="Q4_0,Q4_K_M,Q8_0,F16")
    arguments = parser.parse_args()
    thread_count = count_usable_cores()
    isas = [isa for isa in list_supported_isas(get_host_features()) if isa.int8_dot_intrinsic]
    if not isas:
        sys.exit("measuring the peak arithmetic rate requires VNNI, which this CPU lacks")
    with tempfile.TemporaryDirectory() as cache_directory:
        module = build_module(Path(cache_directory), emit_loops, isas[0])
    (data := allocate_aligned(BUFFER_BYTES))[:] = 1
    bytes_per_thread = BUFFER_BYTES // thread_count // 64 * 64
    addresses = [data.ctypes.data + bytes_per_thread * thread for thread in range(thread_count)]

    def run_loop(name: str, count: int) -> None:
        function = CFUNCTYPE(None, c_void_p, c_int64)(module.get_address(name))
        with ThreadPoolExecutor(thread_count) as pool:
            list(pool.map(function, addresses, [count] * thread_count))

    columns = *BATCH_SIZES, "GB/s", "Share", "G products/s", "Share"
    print("| |", *(f"{column} |" for column in columns))
    for quant in arguments.quants.split(","):
        metadata = read_metadata(
            Path(run_localspec("models", "pull", f"{arguments.model}:{quant}"))
        )
        model = Model(metadata, thread_count, 0, tuned=True)
        runner = ModelRunner(model, 2 * PROMPT_LENGTH)
        tokens = list(range(PROMPT_LENGTH))
        runner.score(tokens, [()])
        workloads = [
            partial(runner.score, tokens, [(7,) * n for n in range(size)]) for size in BATCH_SIZES
        ]
        workloads += [
            partial(sleep, 0.05),  # until ggml's threads stop spinning
            partial(run_loop, "read", bytes_per_thread),
            partial(run_loop, "multiply", DOT_ITERATIONS),
        ]
        samples = [list(map(measure_seconds, workloads)) for _ in range(9)]
        *pass_seconds, _, read_seconds, multiply_seconds = np.median(samples, axis=0)
        # An instruction multiplies four int8 pairs in each lane, or one F32 pair.
        products_per_instruction = isas[0].lane_count * (1 if "F16" in quant else 4)
        instruction_count = thread_count * DOT_ITERATIONS * ACCUMULATOR_COUNT
        rates = (
            metadata.size / pass_seconds[0],
            model.parameter_count * BATCH_SIZES[-1] / pass_seconds[-1],
        )
        peak_rates = (
            bytes_per_thread * thread_count / read_seconds,
            instruction_count * products_per_instruction / multiply_seconds,
        )
        cells = [f"{1000 * seconds:.0f}" for seconds in pass_seconds]
        for rate, peak_rate in zip(rates, peak_rates, strict=True):
            cells += f"{rate / 1e9:.0f}", f"{rate / peak_rate:.0%} of {peak_rate / 1e9:.0f}"
        print(f"| {quant} | {' | '.join(cells)} |", flush=True)
        runner.close()
        model.close()


if __name__ == "__main__":
    main()
