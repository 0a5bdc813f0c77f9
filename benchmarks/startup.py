"""Time to the first token, time to show help, and peak memory, for the default command."""

import argparse
import subprocess
import sys
import time
from statistics import median

from common import LOCALSPEC, measure_command, report_measurement, run_localspec

from localspec import Setup
from localspec.engine.loading import resolve_references
from localspec.engine.memory import get_initial_cache_size
from localspec.runtime.metadata import read_metadata
from localspec.store.fetch import fetch_model
from localspec.system.hardware import format_gib

PROMPT = "Why is the sky blue?"


def measure_time_to_first_byte(*arguments: str) -> float:
    streams = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.DEVNULL}
    start = time.perf_counter()
    with subprocess.Popen([*LOCALSPEC, *arguments], **streams) as process:
        if not process.stdout.read(1):
            sys.exit(f"localspec {' '.join(arguments)} wrote nothing to stdout")
        seconds = time.perf_counter() - start
        process.stdout.read()
    return seconds


def format_latencies(latencies: list[float]) -> str:
    return f"{median(latencies):.2f} s, from {min(latencies):.2f} to {max(latencies):.2f}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--runs", type=int, default=9)
    parser.add_argument("--pause", type=float, default=0, help="idle seconds before each run")
    arguments = parser.parse_args()
    metadata = [read_metadata(fetch_model(model)) for model in resolve_references(Setup())]
    run_localspec("run", "-n", 1, PROMPT)

    run_latencies = []
    for _ in range(arguments.runs):
        time.sleep(arguments.pause)
        run_latencies.append(measure_time_to_first_byte("run", "-n", "8", PROMPT))
    help_latencies = [measure_time_to_first_byte("--help") for _ in range(arguments.runs)]
    context_size = get_initial_cache_size(metadata[0])
    estimated_bytes = sum(each.estimate_memory(context_size) for each in metadata)
    # The prompt nearly fills the context, because KV cache pages become resident only on a write.
    prompt = " one two three four" * (context_size // 4 - 8)
    _, peak_rss = measure_command(*LOCALSPEC, "run", "-c", context_size, "--raw", prompt)
    memory = f"{format_gib(peak_rss)}, {peak_rss / estimated_bytes:.2f}x weights and KV caches"
    passed = [
        report_measurement(
            "first token", format_latencies(run_latencies), "2 s", median(run_latencies) <= 2
        ),
        report_measurement(
            "--help", format_latencies(help_latencies), "0.3 s", median(help_latencies) < 0.3
        ),
        report_measurement("peak memory", memory, "1.25x", peak_rss <= 1.25 * estimated_bytes),
    ]
    sys.exit(not all(passed))


if __name__ == "__main__":
    main()
