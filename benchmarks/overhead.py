"""The slowdown from an inaccurate or slow draft model, and the fraction of decoding time in Python.

Engines with those draft models and with none generate the same answer, interleaved token by token,
so that timing noise affects all equally. Each starts with reset planner estimates, and is timed
from its first token.
"""

import shutil
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path
from statistics import median
from time import perf_counter
from unittest.mock import patch

import gguf
import llama_cpp
import numpy as np
from common import create_argument_parser, read_prompts, report_measurement, run_localspec

from localspec import Engine, Request, Sampling, Setup
from localspec.engine.loading import resolve_references


def shuffle_embeddings(model_path: str, output_path: Path) -> Path:
    """Copy a model with its token embeddings permuted, so that its draft tokens are rejected."""
    shutil.copyfile(model_path, output_path)
    tensors = gguf.GGUFReader(output_path, "r+").tensors
    embeddings = next(tensor for tensor in tensors if "token_embd" in tensor.name)
    embeddings.data[:] = np.random.default_rng(0).permutation(embeddings.data)
    return output_path


def measure_interleaved_rates(engines: Sequence[Engine], request: Request) -> list[float]:
    for engine in engines:
        engine.forget()
    streams = {index: engine.stream(request) for index, engine in enumerate(engines)}
    for stream in streams.values():
        next(stream)
    token_counts = np.zeros(len(engines))
    seconds = np.zeros(len(engines))
    while streams:
        for index, stream in list(streams.items()):
            start = perf_counter()
            event = next(stream, None)
            seconds[index] += perf_counter() - start
            if event is None:
                del streams[index]
            elif getattr(event, "token", None):
                token_counts[index] += 1
    return (token_counts / seconds).tolist()


def check_draft_overhead(
    model: str, drafts: dict[str, str | Path], kernels: str, requests: Sequence[Request]
) -> bool:
    engines = [Engine(Setup(model, draft, kernels=kernels)) for draft in ("none", *drafts.values())]
    rates = np.array([measure_interleaved_rates(engines, request) for request in requests])
    for engine in engines:
        engine.close()
    passed = []
    for draft_name, ratios in zip(drafts, rates[:, 1:].T / rates[:, 0], strict=True):
        name = f"{draft_name} draft, --kernels {kernels}"
        measurement = f"{median(ratios):.3f}x, from {min(ratios):.2f}x to {max(ratios):.2f}x"
        passed.append(report_measurement(name, measurement, "0.97x", median(ratios) >= 0.97))
    return all(passed)


def measure_python_fraction(engine: Engine, requests: Sequence[Request]) -> float:
    """The fraction of decoding time that is spent outside `llama_decode`."""
    native_seconds = total_seconds = 0.0
    llama_decode = llama_cpp.llama_decode

    def time_decode(*arguments):
        nonlocal native_seconds
        start = perf_counter()
        status = llama_decode(*arguments)
        native_seconds += perf_counter() - start
        return status

    for request in requests:
        engine.forget()
        next(stream := engine.stream(request))
        with patch.object(llama_cpp, "llama_decode", time_decode):
            *_, result = stream
        total_seconds += result.stats.decode_seconds
    return 1 - native_seconds / total_seconds


def main() -> None:
    argument_parser = create_argument_parser(__doc__, per_task=1)
    argument_parser.add_argument("--model", default="smollm2-1.7b:Q4_0")
    argument_parser.add_argument("--slow-draft", default="smollm2-360m:F16")
    argument_parser.add_argument("--checks", default="drafts,python")
    arguments = argument_parser.parse_args()
    prompts = [text for _, text in read_prompts(arguments.prompts, arguments.per_task)]
    greedy = [Request(text, arguments.tokens, Sampling(temp=0)) for text in prompts]
    sampled = [Request(text, arguments.tokens, Sampling(seed=1)) for text in prompts]
    passed = []
    if "drafts" in arguments.checks:
        draft_path = run_localspec("models", "pull", resolve_references(Setup(arguments.model))[1])
        with tempfile.TemporaryDirectory() as directory:
            shuffled_path = shuffle_embeddings(draft_path, Path(directory, "draft.gguf"))
            drafts = {"inaccurate": shuffled_path, "slow": arguments.slow_draft}
            for kernels in ("auto", "ggml"):
                passed.append(check_draft_overhead(arguments.model, drafts, kernels, greedy))
    if "python" in arguments.checks:
        for model in (Setup.model, arguments.model):
            with Engine(Setup(model)) as engine:
                for mode, requests in (("greedy", greedy), ("sampled", sampled)):
                    fraction = measure_python_fraction(engine, requests)
                    name = f"Python, {model} {mode}"
                    passed.append(
                        report_measurement(name, f"{fraction:.1%}", "5%", fraction < 0.05)
                    )
    sys.exit(not all(passed))


if __name__ == "__main__":
    main()
