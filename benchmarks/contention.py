"""Decoding rate on an idle machine and with another process that saturates one CPU.

The setups are interleaved, with a new process per prompt. The idle baseline uses all usable
cores, with libgomp's default spin count and no load monitor.
"""

import json
import os
import subprocess
import sys
from contextlib import ExitStack
from statistics import geometric_mean, median

from common import (
    LOCALSPEC,
    create_argument_parser,
    describe_hardware,
    read_prompts,
    report_measurement,
)

FIXED_THREADS_SCRIPT = """
import os
os.environ["GOMP_SPINCOUNT"] = "300000"
import localspec.runtime.threads
localspec.runtime.threads.SAMPLE_INTERVAL = float("inf")
import localspec.__main__
"""
BASELINES = {
    "idle": ([sys.executable, "-c", FIXED_THREADS_SCRIPT, "run"], 0.98),
    "busy": ([*LOCALSPEC, "run", "-t", "1"], 0.9),
}
"""For each load, the command to compare with and the minimum ratio to it."""


def measure_rate(command: list[str], options: list[str]) -> float:
    process = subprocess.run([*command, *options], input="", capture_output=True, text=True)
    if process.returncode:
        sys.exit(process.stderr)
    stats = json.loads(process.stdout)["stats"]
    return (stats["generated_tokens"] - 1) / stats["decode_seconds"]


def compare_rates(load: str, prompts: list[str], options: list[str]) -> bool:
    baseline, minimum_ratio = BASELINES[load]
    commands = [*LOCALSPEC, "run"], baseline
    rates = [], []
    with ExitStack() as stack:
        if load == "busy":
            stack.callback(subprocess.Popen([sys.executable, "-c", "while True: pass"]).kill)
        for prompt_index, prompt in enumerate(prompts):
            for index in (1, 0) if prompt_index % 2 else (0, 1):
                rates[index].append(measure_rate(commands[index], [*options, "-p", prompt]))
    ratios = [rate / baseline_rate for rate, baseline_rate in zip(*rates, strict=True)]
    measurement = (
        f"{geometric_mean(rates[0]):.1f} against {geometric_mean(rates[1]):.1f} tokens/s, "
        f"{geometric_mean(ratios):.3f}x (median {median(ratios):.3f}, "
        f"from {min(ratios):.2f} to {max(ratios):.2f})"
    )
    return report_measurement(
        load, measurement, f"{minimum_ratio}x", geometric_mean(ratios) >= minimum_ratio
    )


def main() -> None:
    argument_parser = create_argument_parser(__doc__, per_task=1)
    argument_parser.add_argument("--loads", nargs="+", choices=BASELINES, default=list(BASELINES))
    argument_parser.add_argument("--tasks", nargs="+", default=["conversation", "math_reasoning"])
    argument_parser.epilog = "Further options, such as -m and --plain, go to `localspec run`."
    arguments, run_options = argument_parser.parse_known_args()
    os.environ.pop("OMP_WAIT_POLICY", None)
    prompts = read_prompts(arguments.prompts, arguments.per_task)
    selected = [prompt for task, prompt in prompts if task in arguments.tasks]
    options = ["--json", "--temp", "0", "--reasoning", "off", "-n", str(arguments.tokens)]
    print(describe_hardware())
    passed = [compare_rates(load, selected, [*options, *run_options]) for load in arguments.loads]
    sys.exit(not all(passed))


if __name__ == "__main__":
    main()
