"""A soak test with concurrent clients, some of which disconnect. It checks responses and RSS."""

import argparse
import sys
from concurrent.futures import ThreadPoolExecutor

import psutil
from common import report_measurement
from served import (
    SCHEMA_CASES,
    build_chat_request,
    build_format_options,
    build_tool_options,
    start_server,
)

VARIANT_COUNT = 57
"""The number of distinct requests, which the clients cycle through."""


def build_request(variant: int) -> dict:
    case = SCHEMA_CASES[variant % len(SCHEMA_CASES)]
    request = build_chat_request(case["prompt"]) | {"seed": variant, "max_tokens": 16}
    if variant % 12 == 0:
        return request | build_tool_options(case) | {"max_tokens": 32}
    if variant % 3 == 0:
        return request | build_format_options(case)
    return request


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="smollm2-135m")
    parser.add_argument("--requests", type=int, default=1000)
    parser.add_argument("--clients", type=int, default=16)
    arguments = parser.parse_args()
    rss_samples = []

    def stream_response(index: int, *, disconnect: bool = False) -> str | None:
        """The response's text and tool arguments, or None after a disconnect."""
        request = build_request(index % VARIANT_COUNT)
        parts = []
        with client.chat.completions.create(**request, stream=True) as stream:
            for chunk in stream:
                delta = chunk.choices[0].delta
                parts.append(delta.content or "")
                parts += (call.function.arguments for call in delta.tool_calls or ())
                if disconnect and len(parts) > 1:
                    return None
        rss_samples.append(psutil.Process(server_pid).memory_info().rss / 2**20)
        return "".join(parts)

    with start_server("-m", arguments.model) as (client, server_pid):
        expected = [stream_response(variant) for variant in range(VARIANT_COUNT)]
        rss_samples.clear()
        with ThreadPoolExecutor(arguments.clients) as pool:
            responses = list(
                pool.map(
                    lambda index: stream_response(index, disconnect=index % 10 == 5),
                    range(arguments.requests),
                )
            )
    matches = [
        response == expected[index % VARIANT_COUNT]
        for index, response in enumerate(responses)
        if response is not None
    ]
    match_summary = f"{sum(matches)} of {len(matches)}, with {responses.count(None)} disconnects"
    rss_by_fifth = [rss_samples[len(rss_samples) * fifth // 5 - 1] for fifth in range(1, 6)]
    rss_summary = ", ".join(f"{rss:.1f}" for rss in rss_by_fifth)
    is_rss_stable = rss_by_fifth[-1] <= 1.01 * rss_by_fifth[0]
    passed = [
        report_measurement(
            "responses equal to a single client's", match_summary, "all", all(matches)
        ),
        report_measurement("MiB after each fifth", rss_summary, "within 1%", is_rss_stable),
    ]
    sys.exit(not all(passed))


if __name__ == "__main__":
    main()
