"""Checks that every finished tool call and JSON answer matches its schema, at temperature 1.5.

With --everyday, it counts the greedy JSON answers to 30 typical prompts that finish with "stop" and
are valid.
"""

import argparse
import json
import sys
from collections import Counter
from itertools import product
from pathlib import Path

from common import report_measurement
from jsonschema import Draft202012Validator
from served import (
    SCHEMA_CASES,
    build_chat_request,
    build_format_options,
    build_tool_options,
    start_server,
)

EVERYDAY_CASES_PATH = Path(__file__).with_name("everyday.jsonl")
CONSTRAINT_MODES = {"response_format": build_format_options, "tool": build_tool_options}


def is_valid(text: str, schema: dict) -> bool:
    try:
        checker = Draft202012Validator.FORMAT_CHECKER
        return Draft202012Validator(schema, format_checker=checker).is_valid(json.loads(text))
    except ValueError:
        return False


def check_everyday_answers(server_options: list[object]) -> bool:
    cases = list(map(json.loads, EVERYDAY_CASES_PATH.read_text(encoding="utf-8").splitlines()))
    options = {"temperature": 0, "reasoning_effort": "none", "max_tokens": 200}
    valid_count = 0
    with start_server(*server_options) as (client, _):
        for case in cases:
            response = client.chat.completions.create(
                **build_chat_request(case["prompt"]), **build_format_options(case), **options
            )
            (choice,) = response.choices
            text = choice.message.content or ""
            passed = choice.finish_reason == "stop" and is_valid(text, case["schema"])
            valid_count += passed
            print("ok" if passed else "FAILED", case["name"], repr(text), flush=True)
    measurement = f"{valid_count} of {len(cases)}"
    minimum = len(cases) - 1
    return report_measurement(
        "finished and valid", measurement, f"at least {minimum}", valid_count >= minimum
    )


def check_sampled_answers(server_options: list[object], seed_count: int) -> bool:
    counts = Counter()
    rules = "exact", "top-k:5"
    with start_server(*server_options) as (client, _):
        for case, mode, rule, seed in product(
            SCHEMA_CASES, CONSTRAINT_MODES, rules, range(seed_count)
        ):
            options = {
                "temperature": 1.5,
                "seed": seed,
                "max_tokens": 160,
                "extra_body": {"accept": rule},
            }
            request = build_chat_request(case["prompt"]) | CONSTRAINT_MODES[mode](case)
            response = client.chat.completions.create(**request, **options)
            (choice,) = response.choices
            if choice.finish_reason == "length":
                counts["truncated"] += 1
                continue
            calls = [call.function.arguments for call in choice.message.tool_calls or ()]
            texts = calls or [choice.message.content]
            valid = all(is_valid(text, case["schema"]) for text in texts)
            valid &= choice.finish_reason == ("tool_calls" if mode == "tool" else "stop")
            counts.update({"finished": 1, "valid": valid, f"{mode} under {rule}": 1})
            if not valid:
                print(case["name"], choice.message)
    print(dict(counts))
    measurement = f"{counts['valid']} of {counts['finished']}"
    passed = counts["valid"] == counts["finished"] >= 200
    return report_measurement("valid", measurement, "all of at least 200", passed)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="smollm2-360m", help="a catalog name or a GGUF file")
    parser.add_argument("--threads", type=int)
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--everyday", action="store_true")
    arguments = parser.parse_args()
    server_options = ["-m", arguments.model]
    if arguments.threads:
        server_options += ["-t", arguments.threads]
    if arguments.everyday:
        sys.exit(not check_everyday_answers(server_options))
    sys.exit(not check_sampled_answers(server_options, arguments.seeds))


if __name__ == "__main__":
    main()
