"""Models with the dimensions of popular ones and random Q4_0 weights, against llama-server.

No drafter can predict such a model's output. So this times plain decoding, the prefill, and a batch
of eight rows, whose latency is the cost of speculation. Each file takes 2 to 5 GB.
"""

import argparse
import sys
import tempfile
import threading
import time
from itertools import pairwise
from pathlib import Path
from statistics import median

from common import LOCALSPEC, measure_command, report_measurement, run_prompt, write_random_model

from localspec import Engine, Request, Setup
from localspec.runtime.metadata import read_metadata
from localspec.system.hardware import count_usable_cores, format_gib
from server import start_baseline_servers

_SIZES = "width", "hidden", "layers", "heads", "kv_heads", "head_size", "words", "experts", "chosen"
SHAPES = {
    "Llama-3.1-8B": ("llama", 4096, 14336, 32, 32, 8, 128, 128_000),
    "Qwen3-30B-A3B, 12 of 48 layers": ("qwen3moe", 2048, 768, 12, 32, 4, 128, 151_000, 128, 8),
    "Qwen3.5-4B": ("qwen35", 2560, 9216, 32, 16, 4, 256, 248_000),
}
CONTEXT_SIZE = 4096
PROMPT = "Some words of a prompt, each byte of which is a token. " * 5


def check_peak_memory(name: str, path: Path, flags: list[object]) -> bool:
    seconds, peak_rss = measure_command(*LOCALSPEC, "run", *flags, "-n", 1, "hi")
    ratio = peak_rss / read_metadata(path).estimate_memory(CONTEXT_SIZE)
    measurement = f"{format_gib(peak_rss)} after {seconds:.0f} s, {ratio:.2f}x the estimate"
    return report_measurement(f"{name}, memory", measurement, "1.25x", ratio <= 1.25)


def compute_rate(runs: list[dict], phase: str) -> float:
    """Tokens per second in `phase`, "prompt" or "decode". The first token is from the prefill."""
    token_count = sum(
        stats["prompt_tokens"] if phase == "prompt" else stats["generated_tokens"] - 1
        for stats in runs
    )
    return token_count / sum(stats[f"{phase}_seconds"] for stats in runs)


def check_rates(name: str, llama_server: Path, flags: list[object]) -> bool:
    runs, baseline_runs = [], []
    with start_baseline_servers([llama_server, *flags], None, ["plain"]) as servers:
        for prompt in (f"{index} {PROMPT}" for index in range(2)):
            runs.append(run_prompt(prompt, *flags, "--plain", "--temp", 0, "-n", 32)["stats"])
            baseline_runs += servers.measure_prompt(prompt, 32, {"temperature": 0}).values()
    passed = []
    for phase in ("prompt", "decode"):
        rate, baseline_rate = compute_rate(runs, phase), compute_rate(baseline_runs, phase)
        ratio = rate / baseline_rate
        measurement = f"{rate:.1f} against {baseline_rate:.1f} tokens/s, {ratio:.2f}x"
        passed.append(report_measurement(f"{name}, {phase}", measurement, "1x", ratio >= 1))
    return all(passed)


def check_batch_latency(name: str, path: Path) -> bool:
    """Time batches of one and eight rows, and prefill batches, which bound a cancel's latency."""
    cancel = threading.Event()
    progress_timestamps = []
    latencies = {1: [], 8: []}

    def record_progress(task: str, fraction_done: float) -> None:
        progress_timestamps.append(time.perf_counter())
        if len(progress_timestamps) > 4:
            cancel.set()

    with Engine(Setup(path), record_progress) as engine:
        tokens = list(PROMPT.encode())
        end = 32
        for row_count in (1, 8) * 6:
            end += row_count
            start = time.perf_counter()
            engine.read(tokens[:end], end - row_count)
            latencies[row_count].append(time.perf_counter() - start)
        engine.generate(Request(PROMPT * 12), cancel)
    ratio = median(latencies[8]) / median(latencies[1])
    print(f"{name}: eight rows take {ratio:.2f}x the time of one")
    cancel_latency = max(later - earlier for earlier, later in pairwise(progress_timestamps))
    return report_measurement(
        f"{name}, cancel", f"within {cancel_latency:.2f} s", "1 s", cancel_latency <= 1
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--llama-server", type=Path, required=True)
    parser.add_argument("--only", default="", help="run the shapes whose names contain this")
    arguments = parser.parse_args()
    passed = []
    for name, (architecture, *sizes) in SHAPES.items():
        if arguments.only not in name:
            continue
        with tempfile.TemporaryDirectory() as directory:
            path = write_random_model(
                Path(directory, "model.gguf"),
                architecture=architecture,
                stored="Q4_0",
                context=CONTEXT_SIZE,
                **dict(zip(_SIZES, sizes, strict=False)),
            )
            flags = ["-m", path, "-t", count_usable_cores(), "-c", CONTEXT_SIZE]
            passed.append(check_peak_memory(name, path, flags))
            passed.append(check_rates(name, arguments.llama_server, flags))
            passed.append(check_batch_latency(name, path))
    sys.exit(not all(passed))


if __name__ == "__main__":
    main()
