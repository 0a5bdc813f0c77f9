"""Measures how often `verify` identifies a server's configuration."""

import argparse
import json
import sys
from collections.abc import Iterator
from contextlib import contextmanager

from common import report_measurement, run_localspec
from served import start_server

from server import SETUPS

MODEL = "smollm2-360m"
DRAFT = "smollm2-135m:Q8_0"
EXPECTED_QUANTS = {"Q4_0": [["Q4_0"]], "Q4_K_M": [["Q4_K_M"]], "Q8_0": [["Q8_0"], ["F16", "Q8_0"]]}
NO_TRUNCATION = "--top-p", "1", "--min-p", "0"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--llama-server", required=True)
    parser.add_argument("--trials", type=int, default=10)
    parser.add_argument("--first-seed", type=int, default=100)
    arguments = parser.parse_args()
    targets_met = []
    exact_results = []

    @contextmanager
    def start_llama_server(model: str, *flags: str) -> Iterator[str]:
        path = run_localspec("models", "pull", model)
        with start_llama_server(
            [arguments.llama_server, "-m", path, "-a", "model", "-c", "2048", "-np", "1", *flags]
        ) as client:
            yield str(client.base_url)

    def run_trials(url: str, count: int, checks: str, quants: str = "F16,Q8_0,Q4_K_M,Q4_0") -> list:
        options = "-m", MODEL, "--quants", quants, "--check", checks, "--json"
        results = []
        for seed in range(arguments.first_seed, arguments.first_seed + count):
            results.append(json.loads(run_localspec("verify", url, *options, "--seed", seed)))
            print(json.dumps(results[-1]), file=sys.stderr, flush=True)
        return results

    def report_rate(name: str, outcomes: list[bool], min_fraction: float = 1) -> None:
        measured = f"{sum(outcomes)} of {len(outcomes)}"
        targets_met.append(
            report_measurement(
                name, measured, f"{min_fraction:.0%}", sum(outcomes) >= min_fraction * len(outcomes)
            )
        )

    short_trial_count = max(arguments.trials // 3, 1)
    for quant, expected in EXPECTED_QUANTS.items():
        with start_llama_server(f"{MODEL}:{quant}") as url:
            exact_results += (results := run_trials(url, arguments.trials, "quant,acceptance"))
        report_rate(
            f"{quant} is named",
            [result["quant"]["consistent_with"] in expected for result in results],
            0.9,
        )
    with start_llama_server(DRAFT) as url:
        report_rate(
            "nothing fits 135M",
            [
                not trial["quant"]["consistent_with"]
                for trial in run_trials(url, short_trial_count, "quant")
            ],
        )
    draft_flags = "-md", run_localspec("models", "pull", DRAFT), *SETUPS["cautious draft"].split()
    with start_llama_server(f"{MODEL}:Q8_0", *draft_flags) as url:
        exact_results += (
            results := run_trials(url, short_trial_count, "quant,acceptance", "Q8_0,Q4_K_M")
        )
    report_rate(
        "Q8_0 is named, with a draft",
        [trial["quant"]["consistent_with"] == ["Q8_0"] for trial in results],
    )
    report_rate(
        "no false alarm",
        [trial["acceptance"]["verdict"] != "relaxed" for trial in exact_results],
        0.95,
    )
    report_rate(
        "exact servers are cleared",
        [trial["acceptance"]["verdict"] == "exact" for trial in exact_results],
        0.9,
    )
    for rule in ("top-k:3", "threshold:0.1"):
        with start_server("-m", f"{MODEL}:Q8_0", "--accept", rule, "-a", "model") as (client, _):
            results = run_trials(
                str(client.base_url), short_trial_count, "acceptance", "Q8_0,Q4_K_M"
            )
        report_rate(
            f"{rule} is flagged", [trial["acceptance"]["verdict"] == "relaxed" for trial in results]
        )
    with start_llama_server(f"{MODEL}:Q8_0", "--top-k", "40", *NO_TRUNCATION) as url:
        results = [
            trial["temperature"]
            for trial in run_trials(url, short_trial_count, "temperature", "Q8_0")
        ]
    report_rate(
        "top-k 40 is found, to within 2",
        [abs((trial["top_k"] or 0) - 40) <= 2 for trial in results],
    )
    with start_llama_server(f"{MODEL}:Q8_0", "--top-k", "0", *NO_TRUNCATION) as url:
        results = [
            trial["temperature"]
            for trial in run_trials(url, short_trial_count, "temperature", "Q8_0")
        ]
    report_rate("a whole tail is found", [trial["verdict"] == "whole" for trial in results])
    sys.exit(not all(targets_met))


if __name__ == "__main__":
    main()
