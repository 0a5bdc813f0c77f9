"""Checks that `exact` gives the tokens of plain decoding, and that seeded runs are reproducible."""

import sys
from collections import defaultdict
from dataclasses import replace
from pathlib import Path

from common import create_argument_parser, read_prompts, report_measurement, run_prompt
from works import build_article_prompts

from localspec import Engine, Request, Sampling, Setup
from localspec_cpu.kernels.formats import FORMATS

RULES = ("exact", "rejection", "top-k:3", "threshold:0.1", "typical")
LONG_CONTEXT_MODELS = (
    *(f"1.7b:{quant}" for quant in ("Q2_K", "Q4_K_M", "Q5_K_M")),
    *(f"360m:{quant}" for quant in ("F16", "BF16", "Q8_0", "Q4_0")),
    *(f"135m:{quant}" for quant in ("Q4_1", "Q5_0", "Q5_1", "IQ4_NL", "IQ4_XS", "F32")),
)
TENSOR_TYPES = FORMATS.keys() - {"MXFP4"}
"""MXFP4 is used only for expert tensors, and SmolLM2 has none."""


def check_long_context(prompts_path: Path, max_tokens: int) -> bool:
    """Compare tree decoding with plain decoding, on models that cover all of TENSOR_TYPES."""
    matches = []
    covered_types = set()
    token_count = accepted_count = 0
    for model in LONG_CONTEXT_MODELS:
        with Engine(Setup(f"smollm2-{model}")) as engine:
            (_, prompt), *_ = build_article_prompts(
                2100, prompts_path, 1, lambda text: len(engine.encode(Request(text)))
            )
            covered_types.update(node.removeprefix("matmul of ") for node in engine.coverage.tuned)
            for temp in (0.0, 0.8):
                request = Request(prompt, max_tokens, Sampling(temp=temp, seed=1))
                plain = engine.generate(replace(request, max_draft=0))
                speculative = engine.generate(replace(request, max_draft=31))
                matches.append(plain.tokens == speculative.tokens)
                token_count += len(speculative.tokens)
                accepted_count += speculative.stats.accepted
    print(f"past 2,000 tokens: {token_count} compared, {accepted_count} accepted draft tokens")
    measurement = (
        f"{sum(matches)} of {len(matches)}, "
        f"in {len(covered_types & TENSOR_TYPES)} of {len(TENSOR_TYPES)} types"
    )
    passed = all(matches) and covered_types >= TENSOR_TYPES
    return report_measurement("exact equals plain past 2,000 tokens", measurement, "all", passed)


def compare_with_plain(model: str, prompts: list[str], max_tokens: int) -> dict[str, list[bool]]:
    matches = defaultdict(list)
    # Two engines, so that plain decoding never reuses a KV cache that speculation wrote.
    with Engine(Setup(model)) as speculative, Engine(Setup(model, "none")) as plain:
        for seed, prompt in enumerate(prompts):
            for temp in (0.0, 0.8):
                request = Request(prompt, max_tokens, Sampling(temp=temp, seed=seed))
                expected = plain.generate(replace(request, max_draft=0)).tokens
                variants = {f"exact at {temp}": request}
                if temp == 0 and seed < 12:
                    variants["top-k:1 at 0.0"] = replace(request, accept="top-k:1")
                for name, variant in variants.items():
                    actual = speculative.generate(variant).tokens
                    matches[f"{name} equals plain"].append(actual == expected)
    return matches


def main() -> None:
    argument_parser = create_argument_parser(__doc__, per_task=10)
    argument_parser.add_argument("--model", default=Setup.model)
    arguments = argument_parser.parse_args()
    prompts = [prompt for _, prompt in read_prompts(arguments.prompts, arguments.per_task)]
    matches_by_check = compare_with_plain(arguments.model, prompts, arguments.tokens)
    for rule in RULES:
        flags = "-m", arguments.model, "-n", arguments.tokens, "--accept", rule, "--seed", 1
        matches_by_check[f"{rule} repeats in a new process"] = [
            run_prompt(prompt, *flags)["tokens"] == run_prompt(prompt, *flags)["tokens"]
            for prompt in prompts[:2]
        ]
    passed = [
        report_measurement(name, f"{sum(matches)} of {len(matches)}", "all", all(matches))
        for name, matches in matches_by_check.items()
    ]
    passed.append(check_long_context(arguments.prompts, arguments.tokens))
    sys.exit(not all(passed))


if __name__ == "__main__":
    main()
