"""Decoding under a JSON Schema: the speedup over llama-server, and equality with plain decoding."""

import argparse
import json
import sys
from collections import Counter, defaultdict

import httpx
from common import report_measurement, run_localspec, run_prompt
from served import SCHEMA_CASES, build_chat_request, build_format_options, start_server

from localspec import Setup
from localspec.engine.loading import resolve_references
from localspec.system.hardware import count_usable_cores
from server import start_baseline_servers

BASELINE_SETUPS = "plain", "cautious draft", "n-gram"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--llama-server", required=True)
    parser.add_argument("--model", default=Setup.model)
    parser.add_argument("--tokens", type=int, default=128)
    arguments = parser.parse_args()
    references = resolve_references(Setup(arguments.model))
    target_path, draft_path = (
        run_localspec("models", "pull", reference) for reference in references
    )
    command = [arguments.llama_server, "-m", target_path, "-t", count_usable_cores(), "-c", 4096]
    totals = defaultdict(Counter)
    matches = []
    with (
        start_baseline_servers(command, draft_path, BASELINE_SETUPS) as servers,
        start_server("-m", arguments.model) as (client, _),
    ):
        for case in SCHEMA_CASES:
            prompt = f"{case['prompt']} Answer in JSON."
            options = build_format_options(case) | {"temperature": 0}
            try:
                stats_by_setup = servers.measure_prompt(prompt, arguments.tokens, options)
            except httpx.HTTPStatusError as error:
                print(f"llama-server rejects the schema {case['name']}: {error.response.text}")
                continue
            response = client.chat.completions.create(
                **build_chat_request(prompt), max_tokens=arguments.tokens, **options
            )
            stats_by_setup["localspec"] = {
                "generated_tokens": response.timings["predicted_n"],
                "decode_seconds": response.timings["predicted_ms"] / 1000,
            }
            flags = "-m", arguments.model, "--temp", 0, "-n", arguments.tokens, "--plain"
            plain = run_prompt(prompt, *flags, "-j", json.dumps(case["schema"]))
            stats_by_setup["localspec --plain"] = plain["stats"]
            matches.append(plain["text"] == response.choices[0].message.content)
            for name, stats in stats_by_setup.items():
                totals[name]["tokens"] += stats["generated_tokens"] - 1
                totals[name]["seconds"] += stats["decode_seconds"]
    rates = {name: total["tokens"] / total["seconds"] for name, total in totals.items()}
    for name, total in totals.items():
        print(f"{name}: {total['tokens']} tokens in {total['seconds']:.1f} s, {rates[name]:.1f}/s")
    speedup = rates["localspec"] / max(rate for name, rate in rates.items() if "llama" in name)
    passed = [
        report_measurement("over llama-server's best", f"{speedup:.2f}x", "2.5x", speedup >= 2.5),
        report_measurement(
            "equal to plain decoding", f"{sum(matches)} of {len(matches)}", "all", all(matches)
        ),
    ]
    sys.exit(not all(passed))


if __name__ == "__main__":
    main()
