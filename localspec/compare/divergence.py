"""KL divergence and perplexity against the reference, by llama-perplexity's definitions."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import chain

import numpy as np

from localspec.decoding.sampling import Logits
from localspec.errors import ModelError
from localspec.runtime.vocabulary import Vocabulary

CHUNK_SIZE = 512
FIRST_SCORED_INDEX = CHUNK_SIZE // 2
"""Predictions from this index on are scored, so that each has context."""

MIN_REFERENCE_LOGPROB = -16.0
"""Tokens whose logprob under the reference is below this are excluded from the KLD sum."""


@dataclass(frozen=True)
class ChunkScores:
    """The scores of one chunk. All fields but `kld` are means over its scored tokens."""

    loss: float
    reference_loss: float
    delta_p: float
    delta_p_squared: float
    same_top: float
    kld: list[float]


def split_into_chunks(text: str, vocabulary: Vocabulary) -> list[tuple[int, ...]]:
    """Complete chunks only. A BOS replaces the first token of each if the model requires one."""
    bos = vocabulary.prepend_bos([])
    tokens = bos + vocabulary.encode_text(text.removesuffix("\n"), parse_special=False)
    starts = range(0, len(tokens) - CHUNK_SIZE + 1, CHUNK_SIZE)
    return [(*bos, *tokens[start + len(bos) : start + CHUNK_SIZE]) for start in starts]


def log_softmax(logits: Logits) -> Logits:
    if not np.isfinite(max_logit := logits.max()):
        raise ModelError("a model produced non-finite logits, so its file may be damaged")
    shifted: Logits = logits - max_logit
    shifted -= np.log(np.exp(shifted).sum())
    return shifted


def score_chunk(
    batches: Iterable[Logits], reference: Iterable[Logits], chunk: Sequence[int]
) -> ChunkScores:
    """Works on one logits row at a time, which fits the CPU cache. Vocabulary padding that only one
    model has is excluded."""
    row_streams = map(chain.from_iterable, (batches, reference))
    token_scores = []
    for model_logits, reference_logits, token in zip(
        *row_streams, chunk[FIRST_SCORED_INDEX + 1 :], strict=True
    ):
        log_q = log_softmax(model_logits[: len(reference_logits)])
        log_p = log_softmax(reference_logits[: len(model_logits)])
        significant_ids = np.flatnonzero(log_p > MIN_REFERENCE_LOGPROB)
        kld = (
            np.exp(log_p[significant_ids]) * (log_p[significant_ids] - log_q[significant_ids])
        ).sum()
        token_scores.append((log_q[token], log_p[token], log_q.argmax() == log_p.argmax(), kld))
    q, p, same_top, klds = np.array(token_scores, np.float64).T
    delta_p = np.exp(q) - np.exp(p)
    means = (float(values.mean()) for values in (-q, -p, delta_p, delta_p**2, same_top))
    loss, reference_loss, mean, squared, same_top_mean = means
    return ChunkScores(
        loss, reference_loss, mean, squared, same_top_mean, [float(f"{k:.5g}") for k in klds]
    )
