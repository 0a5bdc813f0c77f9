"""Speedup over llama-server, with the same files, threads and prompts.

The setups are interleaved prompt by prompt, so that timing noise affects all equally. localspec
runs in a new process for each prompt. The baseline is llama-server's fastest setup.
"""

import argparse
import json
import os
import sys
from collections import defaultdict
from pathlib import Path
from statistics import geometric_mean

from common import (
    create_argument_parser,
    describe_hardware,
    report_measurement,
    run_localspec,
    run_prompt,
)
from works import WORKLOADS, Workload

from localspec import Setup
from localspec.engine.loading import resolve_references
from localspec.prompting.template import load_chat_template
from localspec.system.hardware import count_usable_cores
from server import start_baseline_servers

LOCALSPEC_SETUPS = {"localspec --plain": ["--plain"], "localspec": []}
FORCED_ISA = os.environ.get("LOCALSPEC_ISA", "")


def measure_workload(arguments: argparse.Namespace, workload: Workload, quant: str) -> list[dict]:
    """A sample for each prompt, with its task and the stats of every setup."""
    references = resolve_references(Setup(f"{arguments.model}:{quant}", arguments.draft))
    target_path, draft_path = (
        run_localspec("models", "pull", reference) for reference in references
    )
    with load_chat_template(Path(target_path)) as template:
        encode = template.vocabulary.encode_text
        prompts = workload.build_prompts(
            arguments.prompts,
            arguments.per_task,
            lambda text: len(encode(text, parse_special=False)),
        )
    os.environ["LOCALSPEC_ISA"] = workload.isa or FORCED_ISA
    shared_flags = ["-m", target_path, "-t", arguments.threads, "-c", 4608]
    command = [arguments.avx2_server if workload.isa else arguments.llama_server, *shared_flags]
    baseline_max_tokens = 1 if workload.measures_prefill else arguments.tokens
    samples = []
    with start_baseline_servers(command, draft_path, workload.baseline_setups) as servers:
        for seed, (task, prompt) in enumerate(prompts):
            sampling = {"seed": seed} if workload.is_sampled else {"temperature": 0}
            stats_by_setup = servers.measure_prompt(prompt, baseline_max_tokens, sampling)
            # With -n 1, localspec would skip the draft model's prefill.
            flags = [*shared_flags, "-md", draft_path, "-n", arguments.tokens]
            flags += ["--seed", seed] if workload.is_sampled else ["--temp", 0]
            for name, setup_flags in LOCALSPEC_SETUPS.items():
                stats_by_setup[name] = run_prompt(prompt, *flags, *setup_flags)["stats"]
            samples.append({"task": task, "setups": stats_by_setup})
            rates = (compute_rate(workload, [stats]) for stats in stats_by_setup.values())
            print(quant, task, *(f"{rate:.1f}" for rate in rates), file=sys.stderr)
    return samples


def compute_rate(workload: Workload, runs: list[dict]) -> float:
    """Tokens per second: of the prefill, or of decoding from the first token to the last."""
    if workload.measures_prefill:
        seconds = sum(stats["prompt_seconds"] for stats in runs)
        return sum(stats["prompt_tokens"] for stats in runs) / seconds
    seconds = sum(stats["decode_seconds"] for stats in runs)
    return sum(stats["generated_tokens"] - 1 for stats in runs) / max(seconds, 1e-9)


def print_rate_table(title: str, workload: Workload, samples: list[dict]) -> dict[str, float]:
    """Print the rates by setup and task, and return each setup's geometric mean."""
    runs_by_setup = defaultdict(lambda: defaultdict(list))
    for sample in samples:
        for setup, stats in sample["setups"].items():
            runs_by_setup[setup][sample["task"]].append(stats)
    # A run that generates one token has no decoding rate.
    tasks = [
        task
        for task in runs_by_setup["localspec"]
        if all(compute_rate(workload, by_task[task]) for by_task in runs_by_setup.values())
    ]
    print(f"\n| {title} | {' | '.join(tasks)} | mean |\n{'|---' * (len(tasks) + 2)}|")
    means = {}
    for setup, runs_by_task in runs_by_setup.items():
        rates = [compute_rate(workload, runs_by_task[task]) for task in tasks]
        means[setup] = geometric_mean(rates)
        print(f"| {setup} | {' | '.join(f'{rate:.1f}' for rate in (*rates, means[setup]))} |")
    return means


def report_speedup(title: str, workload: Workload, quant: str, samples: list[dict]) -> bool:
    means = print_rate_table(title, workload, samples)
    baseline = max(means.keys() - LOCALSPEC_SETUPS.keys(), key=means.__getitem__)
    speedup = means["localspec"] / means[baseline]
    kernel_speedup = means["localspec --plain"] / means[baseline]
    prompt_speedups = [
        compute_rate(workload, [sample["setups"]["localspec"]]) / baseline_rate
        for sample in samples
        if (baseline_rate := compute_rate(workload, [sample["setups"][baseline]]))
    ]
    measurement = (
        f"{speedup:.2f}x {baseline}: kernels {kernel_speedup:.2f}x, "
        f"speculation {speedup / kernel_speedup:.2f}x; "
        f"single prompts from {min(prompt_speedups):.2f}x to {max(prompt_speedups):.2f}x"
    )
    target = workload.target_speedups.get(quant, 1.0)
    return report_measurement(f"\n{title}", measurement, f"{target}x", speedup >= target)


def main() -> None:
    argument_parser = create_argument_parser(__doc__, per_task=2)
    argument_parser.add_argument("--llama-server", type=Path, required=True)
    argument_parser.add_argument("--avx2-server", type=Path, help="an AVX2-only llama-server")
    argument_parser.add_argument("--works", help=f"workloads, from {', '.join(WORKLOADS)}")
    argument_parser.add_argument("--model", default="smollm2-1.7b")
    argument_parser.add_argument("--draft", help="default: the catalog's")
    argument_parser.add_argument("--quants", help="default: those with a target in each workload")
    argument_parser.add_argument("--threads", type=int, default=count_usable_cores())
    argument_parser.add_argument("--out", type=Path, help="a JSON file for the raw samples")
    arguments = argument_parser.parse_args()
    available = [name for name in WORKLOADS if arguments.avx2_server or not WORKLOADS[name].isa]
    names = arguments.works.split(",") if arguments.works else available
    if set(names) - set(available):
        argument_parser.error(f"--works takes {', '.join(WORKLOADS)}, and avx2 needs --avx2-server")
    print(describe_hardware())
    samples_by_title = {}
    passed = []
    for name in names:
        workload = WORKLOADS[name]
        quants = arguments.quants.upper().split(",") if arguments.quants else None
        for quant in quants or workload.target_speedups:
            title = f"{name}, {quant}"
            samples = samples_by_title[title] = measure_workload(arguments, workload, quant)
            passed.append(report_speedup(title, workload, quant, samples))
            if arguments.out:
                arguments.out.write_text(json.dumps(samples_by_title, indent=1))
    sys.exit(not all(passed))


if __name__ == "__main__":
    main()
