"""Client-side decoding rates of the server and the drop-in, versus `run` and llama-cpp-python."""

import sys
import time
from collections import defaultdict
from collections.abc import Callable, Iterable
from statistics import geometric_mean

import llama_cpp
from common import (
    create_argument_parser,
    read_prompts,
    report_measurement,
    run_localspec,
    run_prompt,
)
from served import build_chat_request, start_server

from localspec import Setup, dropin
from localspec.system.hardware import count_usable_cores

TARGET_RATIOS = (
    ("server", "run", 0.95),
    ("drop-in", "run", 0.95),
    ("drop-in", "llama-cpp-python", 2),
)
"""(interface, baseline, minimum ratio of their rates)"""


def measure_stream_rate(
    chunks: Iterable[tuple[str | None, str | None]], tokenize: Callable[..., list[int]]
) -> float:
    """Tokens per second, for `chunks` of (text, finish reason).

    As in `run`, the time is from the first token to the last, and a stop token is counted.
    """
    timestamps, texts, finish_reasons = zip(
        *((time.perf_counter(), text or "", reason) for text, reason in chunks if text or reason),
        strict=True,
    )
    token_count = len(tokenize("".join(texts).encode(), add_bos=False))
    if finish_reasons[-1] == "stop":
        token_count += 1
    return (token_count - 1) / (timestamps[-1] - timestamps[0])


def report_rates(rates: dict[str, list[float]]) -> bool:
    means = {name: geometric_mean(samples) for name, samples in rates.items()}
    print("; ".join(f"{name} {mean:.1f}" for name, mean in means.items()))
    passed = []
    for name, baseline, target in TARGET_RATIOS:
        prompt_ratios = [a / b for a, b in zip(rates[name], rates[baseline], strict=True)]
        ratio = means[name] / means[baseline]
        measurement = f"{ratio:.2f}x, from {min(prompt_ratios):.2f} to {max(prompt_ratios):.2f}"
        passed.append(
            report_measurement(
                f"{name} over {baseline}", measurement, f"{target}x", ratio >= target
            )
        )
    return all(passed)


def main() -> None:
    argument_parser = create_argument_parser(__doc__, per_task=2)
    argument_parser.add_argument("--model", default=Setup.model)
    arguments = argument_parser.parse_args()
    path = run_localspec("models", "pull", arguments.model)
    core_count = count_usable_cores()
    load_options = {"n_ctx": 4096, "verbose": False}
    thread_options = {"n_threads": core_count, "n_threads_batch": core_count}
    llamas = {
        "drop-in": dropin.Llama(path, **load_options),
        "drop-in, no draft model": dropin.Llama(
            path, draft="none", **load_options, **thread_options
        ),
        "llama-cpp-python": llama_cpp.Llama(path, **load_options, **thread_options),
    }
    request_options = {"temperature": 0, "max_tokens": arguments.tokens, "stream": True}

    def measure_rate(name: str, prompt: str) -> float:
        if name == "run":
            flags = "-m", arguments.model, "--temp", 0, "-n", arguments.tokens
            stats = run_prompt(prompt, *flags)["stats"]
            return (stats["generated_tokens"] - 1) / stats["decode_seconds"]
        request = build_chat_request(prompt)
        if name == "server":
            stream = client.chat.completions.create(**request, **request_options)
            choices = (chunk.choices[0] for chunk in stream)
            chunks = ((choice.delta.content, choice.finish_reason) for choice in choices)
        else:
            stream = llamas[name].create_chat_completion(request["messages"], **request_options)
            choices = (chunk["choices"][0] for chunk in stream)
            chunks = (
                (choice["delta"].get("content"), choice["finish_reason"]) for choice in choices
            )
        return measure_stream_rate(chunks, llamas["drop-in"].tokenize)

    names = ["run", "server", *llamas]
    rates = defaultdict(list)
    with start_server("-m", arguments.model) as (client, _):
        for index, (task, prompt) in enumerate(read_prompts(arguments.prompts, arguments.per_task)):
            for name in reversed(names) if index % 2 else names:
                rates[name].append(measure_rate(name, prompt))
            print(task, *(f"{rates[name][-1]:.1f}" for name in names), file=sys.stderr)
    sys.exit(not report_rates(rates))


if __name__ == "__main__":
    main()
