"""Compares `localspec compare` with llama-perplexity on the same files: metrics, time and disk."""

import argparse
import json
import re
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from common import report_measurement, run_localspec

from localspec.system.hardware import count_usable_cores

METRIC_PATTERNS = {"kld_mean": r"Mean\s+KLD", "perplexity": r"Mean PPL\(Q\)"}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("texts", type=Path, nargs="+")
    parser.add_argument("--llama-perplexity", required=True)
    parser.add_argument("--model", default="smollm2-1.7b")
    parser.add_argument("--quants", default="Q8_0,Q4_K_M,Q4_0")
    parser.add_argument("--chunks", type=int, default=8)
    arguments = parser.parse_args()
    quants = ["F16", *arguments.quants.upper().split(",")]
    files = {
        quant: run_localspec("models", "pull", f"{arguments.model}:{quant}") for quant in quants
    }

    targets_met = []
    for text in arguments.texts:
        with tempfile.TemporaryDirectory() as scratch:
            output_directory = Path(scratch, "ours")
            logits = Path(scratch, "logits")
            start_time = time.perf_counter()
            options = "--quants", ",".join(quants), "--text", text, "--chunks", arguments.chunks
            stdout = run_localspec(
                "compare",
                arguments.model,
                *options,
                "--measure",
                "text",
                "--out",
                output_directory,
                "--json",
            )
            localspec_metrics = {row["quant"]: row["quality"] for row in json.loads(stdout)["rows"]}
            split_time = time.perf_counter()
            baseline_output = {
                quant: run_llama_perplexity(arguments, files[quant], text, logits)
                for quant in quants
            }
            seconds = split_time - start_time, time.perf_counter() - split_time
            disk = (
                sum(file.stat().st_size for file in output_directory.rglob("*")),
                logits.stat().st_size,
            )

        measured = f"{seconds[0]:.0f} s against {seconds[1]:.0f} s, {seconds[1] / seconds[0]:.2f}x"
        targets_met.append(
            report_measurement(text.name, measured, "2x", seconds[1] >= 2 * seconds[0])
        )
        measured = f"{disk[0] / 1e6:.1f} MB against {disk[1] / 1e6:.0f} MB"
        targets_met.append(report_measurement("disk", measured, "a tenth", disk[0] <= disk[1] / 10))
        targets_met.append(
            report_measurement(
                "F16",
                str(reference_kld := localspec_metrics["F16"]["kld_mean"]),
                "0",
                reference_kld == 0,
            )
        )
        for quant in quants[1:]:
            for key, label in METRIC_PATTERNS.items():
                match = re.search(rf"{label}\s*:\s*(\S+) ±\s*(\S+)", baseline_output[quant])
                value, error = map(float, match.groups())
                difference = localspec_metrics[quant][key] - value
                measured = (
                    f"{localspec_metrics[quant][key]:.5g} against {value:.5g} ± {error:.2g}, "
                    f"{difference / value:+.2%}"
                )
                is_close = abs(difference) <= max(0.02 * value, error)
                targets_met.append(
                    report_measurement(
                        f"{quant} {key}", measured, "2% or the stated error", is_close
                    )
                )
    sys.exit(not all(targets_met))


def run_llama_perplexity(
    arguments: argparse.Namespace, model: str, text: Path, logits: Path
) -> str:
    """The first model writes the logits, and the others are compared with them."""
    command = [arguments.llama_perplexity, "-m", model, "-f", text, "--kl-divergence-base", logits]
    command += ["-c", 512, "--chunks", arguments.chunks, "-t", count_usable_cores()]
    if logits.exists():
        command.append("--kl-divergence")
    process = subprocess.run(
        list(map(str, command)), capture_output=True, encoding="utf-8", check=True
    )
    return process.stdout + process.stderr


if __name__ == "__main__":
    main()
