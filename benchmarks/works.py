"""The workloads of the speed benchmark, each with its target speedups over llama-server."""

import inspect
import shlex
import statistics
import textwrap
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from common import read_prompts

type TaskPrompts = list[tuple[str, str]]
"""(task, text)"""
type TokenCounter = Callable[[str], int]

_DEFAULT_SETUPS = "plain", "cautious draft", "n-gram", "n-gram and draft"
_LONG_NGRAM_SETUPS = "plain", "long n-gram", "long n-gram and draft", "ngram-mod"
_CODE_EDITS = (
    (textwrap.dedent, "Rename the variable margin to common"),
    (statistics.median_grouped, "Rename the parameter data to values"),
    (shlex.split, "Add type annotations"),
)


@dataclass(frozen=True)
class Workload:
    build_prompts: Callable[[Path, int, TokenCounter], TaskPrompts]
    """Takes the path of Spec-Bench's file, the prompt count per task, and a token counter."""
    target_speedups: dict[str, float]
    """By quant."""
    baseline_setups: tuple[str, ...] = _DEFAULT_SETUPS
    is_sampled: bool = False
    measures_prefill: bool = False
    """Whether the measured rate is that of the prefill, instead of decoding."""
    isa: str = ""


def build_spec_bench_prompts(path: Path, per_task: int, count_tokens: TokenCounter) -> TaskPrompts:
    return read_prompts(path, per_task)


def build_code_prompts(path: Path, per_task: int, count_tokens: TokenCounter) -> TaskPrompts:
    """Edits to functions of Python's standard library, without their docstrings."""
    prompts = []
    for function, edit in _CODE_EDITS:
        signature, _, body = inspect.getsource(function).split('"""', 2)
        code = signature.rstrip() + body
        instruction = f"{edit} in this function, and give the whole function again."
        prompts.append((function.__name__, f"{instruction}\n\n```python\n{code}```"))
    return prompts


def build_article_prompts(
    token_count: int, path: Path, per_task: int, count_tokens: TokenCounter
) -> TaskPrompts:
    """Spec-Bench's news articles, concatenated to `token_count` tokens, then a question."""
    articles = [text for task, text in read_prompts(path, 8) if task == "summarization"]
    words = "\n\n".join(text.removeprefix("Summarize: ") for text in articles).split(" ")
    low, high = 0, len(words)
    while high - low > 1:
        middle = (low + high) // 2
        if count_tokens(" ".join(words[:middle])) < token_count:
            low = middle
        else:
            high = middle
    context = " ".join(words[:high])
    questions = {
        "summary": "Summarize each of these articles in your own words.",
        "opinion": "Which of these stories matters most, and why? Argue your case at length.",
    }
    return [(task, f"{context}\n\n{question}") for task, question in questions.items()]


WORKLOADS = {
    "greedy": Workload(
        build_spec_bench_prompts, {"Q4_0": 2.5, "Q4_K_M": 2.5, "Q8_0": 3.5, "F16": 3}
    ),
    "sampled": Workload(build_spec_bench_prompts, {"Q4_K_M": 2, "Q8_0": 2.5}, is_sampled=True),
    "code": Workload(build_code_prompts, {"Q4_K_M": 2.5, "Q8_0": 4.5}, _LONG_NGRAM_SETUPS),
    "long": Workload(partial(build_article_prompts, 4000), {"Q4_K_M": 2, "Q8_0": 2.5}),
    "prompt": Workload(
        partial(build_article_prompts, 1000),
        {"Q4_0": 1.4, "Q4_K_M": 1.4, "Q8_0": 2},
        ("plain",),
        measures_prefill=True,
    ),
    "avx2": Workload(build_spec_bench_prompts, {"Q4_K_M": 1.5, "Q8_0": 1.5}, isa="avx2"),
}
