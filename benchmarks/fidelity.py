"""Each quant's KL divergence from F16, on the CPU plugin's kernels and on ggml's.

As in llama-perplexity, the text is split into chunks of 512 tokens and their second halves are
scored. With --reference, it also checks that localspec's conversion gives the tokens and logits of
that file, which llama.cpp's convert_hf_to_gguf.py made from the same checkpoint with --outtype f16.
"""

import argparse
import sys
from pathlib import Path

import numpy as np
from common import read_prompts, report_measurement
from scipy.special import log_softmax

from localspec.engine.model_runner import ModelRunner
from localspec.runtime.metadata import read_metadata
from localspec.runtime.model import Model
from localspec.store.fetch import fetch_model
from localspec.store.reference import parse_reference
from localspec.system.hardware import count_usable_cores

CHUNK_SIZE = 512


def compute_chunk_logits(reference: str, text: str, chunk_count: int, *, tuned: bool = False):
    """The text's tokens, and the logits over the second half of each chunk."""
    model = Model(
        read_metadata(fetch_model(parse_reference(reference))), count_usable_cores(), 0, tuned=tuned
    )
    runner = ModelRunner(model, CHUNK_SIZE)
    batches = []
    tokens = model.vocabulary.encode_text(text, parse_special=False)
    for start in range(0, min(chunk_count, len(tokens) // CHUNK_SIZE) * CHUNK_SIZE, CHUNK_SIZE):
        outputs = runner.compute_logits(tokens[start : start + CHUNK_SIZE - 1], CHUNK_SIZE // 2 - 1)
        batches += [logits.copy() for logits in outputs]
    runner.close()
    model.close()
    return tokens, np.concatenate(batches)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("prompts", type=Path, help="Spec-Bench's question.jsonl")
    parser.add_argument("--chunks", type=int, default=12)
    parser.add_argument("--model", default="smollm2-1.7b")
    parser.add_argument("--quants", default="Q8_0,Q4_0")
    parser.add_argument("--reference", help="a GGUF file")
    arguments = parser.parse_args()
    text = "\n\n".join(prompt for _, prompt in read_prompts(arguments.prompts, 40))

    tokens, logits = compute_chunk_logits(f"{arguments.model}:F16", text, arguments.chunks)
    print(f"{arguments.model}: {len(tokens):,} tokens, {len(logits):,} scored")
    passed = []
    if arguments.reference:
        reference_tokens, reference_logits = compute_chunk_logits(
            arguments.reference, text, arguments.chunks
        )
        max_difference = np.abs(logits - reference_logits).max()
        same_tokens = tokens == reference_tokens
        measurement = f"same token ids: {same_tokens}, largest logit difference: {max_difference}"
        is_identical = same_tokens and max_difference == 0
        passed.append(report_measurement("conversion", measurement, "none", is_identical))

    log_p = log_softmax(logits, axis=1)

    def compute_kl_divergence(quant: str, *, tuned: bool) -> float:
        _, logits = compute_chunk_logits(
            f"{arguments.model}:{quant}", text, arguments.chunks, tuned=tuned
        )
        return (np.exp(log_p) * (log_p - log_softmax(logits, axis=1))).sum(axis=1).mean()

    for quant in arguments.quants.upper().split(","):
        tuned_kl = compute_kl_divergence(quant, tuned=True)
        ggml_kl = compute_kl_divergence(quant, tuned=False)
        measurement = f"KL {tuned_kl:.5f} against ggml's {ggml_kl:.5f}, {tuned_kl / ggml_kl:.3f}x"
        passed.append(report_measurement(quant, measurement, "1.05x", tuned_kl <= 1.05 * ggml_kl))
    sys.exit(not all(passed))


if __name__ == "__main__":
    main()
