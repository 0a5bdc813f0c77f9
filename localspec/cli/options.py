"""The declaration of every option, with llama.cpp's flag where it has one."""

import os
import re
from pathlib import Path
from typing import Annotated, Any, Literal

from typer import BadParameter, Option

from localspec.config.sampling import Sampling
from localspec.errors import UsageError


def _parse_layer_count(text: str) -> int:
    if text.lower() in ("all", "auto", "-1"):
        return -1
    if not text.isdecimal():
        raise BadParameter(f"{text!r} is not a number of layers, or all")
    return min(int(text), 9999)


def _parse_byte_size(text: str) -> int:
    """G and GiB are powers of 1024, and GB is a power of 1000."""
    match = re.fullmatch(
        r"(\d{1,15}(?:\.\d+)?|\.\d+) ?(?:([KMGT])(I?B)?|(B))?", text.strip().upper()
    )
    if not match or (not any(match.groups()[1:]) and float(match[1]) > 1024):
        raise BadParameter(f"{text!r} is not a size such as 1500MiB, 4G or 4GB")
    power = 0 if match[4] else " KMGT".index(match[2] or "G")
    return round(float(match[1]) * int((1000 if match[3] == "B" else 1024) ** power))


def _parse_kld(text: str) -> float:
    try:
        if 0 <= (limit := float(text)) <= 1000:
            return limit
    except ValueError:
        pass
    raise BadParameter(f"{text!r} is not a number between 0 and 1000")


def _build_model_option(default: str) -> Any:
    help = f"A GGUF file, owner/repo:QUANT or a catalog name.{default}"
    return Option("-m", "--model", "-hf", "--hf-repo", metavar="MODEL", help=help)


def _build_max_tokens_option(default: str) -> Any:
    help = f"Maximum number of tokens to generate.  [default: {default}]"
    return Option("-n", "--predict", "--n-predict", metavar="N", show_default=False, help=help)


def _build_seed_option(default: str) -> Any:
    return Option("-s", "--seed", metavar="N", show_default=False, help=f"[default: {default}]")


def _build_sampling_option(*names: str, metavar: str, help: str = "0 disables it.") -> Any:
    default = getattr(Sampling, names[0].lstrip("-").replace("-", "_"))
    return Option(*names, metavar=metavar, help=f"{help}  [default: the model's, or {default}]")


def build_list_option(*names: str, help: str, default: str) -> Any:
    return Option(*names, metavar="LIST", show_default=False, help=f"{help}  [default: {default}]")


REASONING = {"on": True, "off": False, "auto": None}

Model = Annotated[str | None, _build_model_option("  [default: smollm2-1.7b:Q8_0]")]
ComparedModel = Annotated[str | None, _build_model_option("")]
Draft = Annotated[
    str | None,
    Option(
        *("-md", "--model-draft"),
        metavar="MODEL",
        help="The draft model, or none.  [default: the catalog's]",
    ),
]
Context = Annotated[
    int,
    Option(
        *("-c", "--ctx-size"),
        metavar="N",
        show_default=False,
        help="Context size in tokens.  [default: the model's trained context]",
    ),
]
Threads = Annotated[
    int,
    Option(
        *("-t", "--threads"),
        metavar="N",
        show_default=False,
        help="Maximum number of CPU threads.  [default: the usable cores]",
    ),
]
GpuLayers = Annotated[
    int | None,
    Option(
        *("-ngl", "--gpu-layers", "--n-gpu-layers"),
        metavar="N",
        parser=_parse_layer_count,
        help="Layers to offload to the GPU.  [default: all]",
    ),
]
DraftGpuLayers = Annotated[
    int | None,
    Option(
        *("-ngld", "--gpu-layers-draft"),
        metavar="N",
        parser=_parse_layer_count,
        help="The draft model's layers to offload.  [default: all, or none with -ngl 0]",
    ),
]
Kernels = Annotated[
    Literal["auto", "ggml"],
    Option("--kernels", case_sensitive=False, help="Tuned CPU kernels where supported, or ggml's."),
]

Prompt = Annotated[str | None, Option("-p", "--prompt", metavar="TEXT", help="The prompt.")]
PromptFile = Annotated[
    Path | None, Option("-f", "--file", metavar="FILE", help="A UTF-8 file to add to the prompt.")
]
System = Annotated[
    str | None, Option("-sys", "--system-prompt", metavar="TEXT", help="The system prompt.")
]
Raw = Annotated[bool, Option("--raw", help="Continue the prompt with no chat template.")]
Reasoning = Annotated[
    Literal["on", "off", "auto"],
    Option("--reasoning", case_sensitive=False, help="Enable a reasoning model's thinking."),
]
MaxTokens = Annotated[int, _build_max_tokens_option("no limit")]
ComparedMaxTokens = Annotated[int, _build_max_tokens_option("128")]
Stop = Annotated[
    list[str] | None,
    Option("--stop", metavar="TEXT", help="Stop generating before this string. May be repeated."),
]

Schema = Annotated[
    str | None,
    Option(
        "-j", "--json-schema", metavar="SCHEMA", help="Constrain the output to this JSON Schema."
    ),
]
SchemaFile = Annotated[
    Path | None, Option("-jf", "--json-schema-file", metavar="FILE", help="The same, from a file.")
]
Grammar = Annotated[
    str | None, Option("--grammar", metavar="GBNF", help="Constrain the output to this grammar.")
]
GrammarFile = Annotated[
    Path | None, Option("--grammar-file", metavar="FILE", help="The same, from a file.")
]
Regex = Annotated[
    str | None, Option("--regex", metavar="PATTERN", help="Constrain the output to this pattern.")
]

Seed = Annotated[int, _build_seed_option("random")]
FixedSeed = Annotated[int, _build_seed_option("0")]
Temp = Annotated[
    float | None,
    _build_sampling_option("--temp", "--temperature", metavar="T", help="0 is greedy."),
]
TopK = Annotated[int | None, _build_sampling_option("--top-k", metavar="K")]
TopP = Annotated[
    float | None, _build_sampling_option("--top-p", metavar="P", help="1 disables it.")
]
MinP = Annotated[float | None, _build_sampling_option("--min-p", metavar="P")]
RepeatPenalty = Annotated[
    float | None, _build_sampling_option("--repeat-penalty", metavar="X", help="1 disables it.")
]
ComparedTopK = Annotated[int, Option("--top-k", metavar="K", help="0 disables it.")]
ComparedTopP = Annotated[float, Option("--top-p", metavar="P", help="1 disables it.")]
ComparedMinP = Annotated[float, Option("--min-p", metavar="P", help="0 disables it.")]
PresencePenalty = Annotated[float, Option("--presence-penalty", metavar="X", help="0 disables it.")]
FrequencyPenalty = Annotated[
    float, Option("--frequency-penalty", metavar="X", help="0 disables it.")
]
RepeatLastN = Annotated[
    int | None,
    _build_sampling_option(
        "--repeat-last-n", metavar="N", help="Number of recent tokens to penalize."
    ),
]

Accept = Annotated[
    str,
    Option(
        "--accept",
        metavar="RULE",
        help="exact or rejection; or, at a cost in quality, top-k:K, threshold:P or typical.",
    ),
]
Plain = Annotated[bool, Option("--plain", help="Disable speculative decoding.")]
MaxDraft = Annotated[
    int,
    Option(
        "--spec-draft-n-max",
        metavar="N",
        help="Maximum draft tokens per pass. The planner uses fewer if that is faster.",
    ),
]
Json = Annotated[bool, Option("--json", help="Print one JSON object.")]

ListValues = list[str] | None
Quants = Annotated[
    ListValues,
    build_list_option(
        "--quants", help="Quantizations of MODEL, or GGUF files.", default="Q8_0,Q4_K_M,Q4_0"
    ),
]
Requests = Annotated[
    Path | None,
    Option(
        "--requests",
        metavar="FILE",
        help="Chat requests with tools, as JSONL.  [default: built in]",
    ),
]
Format = Annotated[
    Literal["table", "tables", "json", "csv", "samples", "markdown", "html"] | None,
    Option(
        "--format",
        metavar="FORMAT",
        case_sensitive=False,
        help="table, tables (with every detail), json, csv, samples (the answers as CSV), markdown "
        "or html.  [default: table]",
    ),
]
MaxKld = Annotated[
    float | None,
    Option(
        "--max-kld",
        metavar="X",
        parser=_parse_kld,
        help="Recommend no quant with a higher mean KLD.  [default: 0.05]",
    ),
]
MaxMemory = Annotated[
    int | None,
    Option(
        "--max-memory",
        metavar="SIZE",
        parser=_parse_byte_size,
        help="Memory limit for a recommendation, such as 4G, with its draft and a full context.",
    ),
]
FailAboveKld = Annotated[
    float | None,
    Option(
        "--fail-above-kld",
        metavar="X",
        parser=_parse_kld,
        help="Exit with 1 if any quant's mean KLD is higher.",
    ),
]


def parse_thread_count(threads: int) -> int | None:
    return None if threads in (0, -1) else threads


def split_list_values(option: str, values: list[str] | None) -> tuple[str, ...]:
    """The unique items of a repeatable, comma-separated option. A file's path is not split."""
    parts: list[str] = []
    for value in values or ():
        parts += [value] if os.path.isfile(value) else value.split(",")  # noqa: PTH113
    items = tuple(dict.fromkeys(filter(None, map(str.strip, parts))))
    if values and not items:
        raise UsageError(f"{option} is empty")
    return items
