"""Detects a sampler's truncation: top-k, top-p and min-p.

Each combination is tested against no truncation, by the likelihood ratio of the sampled tokens. A
combination that retains them all gains the probability mass that it removes.
"""

from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np

from localspec.decoding.sampling import Floats, Logits
from localspec.verify.results import TruncationCheck

TOP_K = np.array([*range(1, 101), 128, 150, 200, 256, 500, 1000])
TOP_P = np.array([0.5, 0.6, 0.7, 0.8, 0.85, 0.9, 0.95, 0.98, 0.99])
MIN_P = np.array([0.2, 0.1, 0.05, 0.02, 0.01, 0.005, 0.001])

RANK_NOISE = 0.06
"""The relative noise in a token's rank."""
OUTLIER_FRACTION = 0.02
"""The fraction of tokens that may have any rank."""
MIN_EVIDENCE_NATS = 10
"""The penalized log likelihood ratio that the verdict `cut` requires."""
PARAMETER_PENALTY_NATS = 5
"""The penalty for each active truncation parameter."""
SIGNIFICANCE_NATS = 3
"""Smaller differences in log likelihood are not significant."""


@dataclass(frozen=True)
class TruncationEvidence:
    """One sampled answer, under the local model."""

    ranks: list[int]
    evidence: Floats
    """The log likelihood ratio by (top-k, top-p, min-p). The last index of an axis disables it."""


def compute_evidence(logits: Logits, tokens: Iterable[int], temp: float) -> TruncationEvidence:
    """Tests both orders: llama.cpp applies top-p and min-p before the temperature, and other
    servers after it."""
    ranks = []
    evidence = np.zeros((len(TOP_K) + 1, 2 * len(TOP_P) + 1, 2 * len(MIN_P) + 1))
    for row, token in zip(logits, tokens, strict=True):
        ranks.append(rank := 1 + int(np.count_nonzero(row > row[token])))
        if not temp:
            continue
        logit_gaps = np.sort(row.max() - row)
        vocabulary_size = len(row)
        masses = [np.exp(-logit_gaps / scale).cumsum(dtype=np.float64) for scale in (1, temp)]
        top_p_sizes = [1 + mass.searchsorted(TOP_P * mass[-1]) for mass in masses]
        min_p_sizes = [
            logit_gaps.searchsorted(-scale * np.log(MIN_P), "right") for scale in (1, temp)
        ]
        k, p, m = np.ix_(
            *(np.append(sizes, vocabulary_size) for sizes in (TOP_K, top_p_sizes, min_p_sizes))
        )
        retained_count = np.minimum(np.minimum(np.minimum(k, vocabulary_size), p), m)
        retention_probability = (
            1 + np.tanh((retained_count + 0.5 - rank) / (RANK_NOISE * retained_count))
        ) / 2
        likelihood_ratio = np.where(
            retained_count < vocabulary_size,
            retention_probability * masses[1][-1] / masses[1][retained_count - 1],
            1,
        )
        evidence += np.log(OUTLIER_FRACTION + (1 - OUTLIER_FRACTION) * likelihood_ratio)
    return TruncationEvidence(ranks, evidence)


def check_truncation(answers: Iterable[TruncationEvidence], caveat: str | None) -> TruncationCheck:
    if not (answers := list(answers)):
        return TruncationCheck("can't tell", "No sampled answer could be read.")
    evidence = np.sum([answer.evidence for answer in answers], axis=0)
    parameter_counts = np.sum(
        [indexes < indexes.max() for indexes in np.indices(evidence.shape)], axis=0
    )
    penalized_evidence = evidence - PARAMETER_PENALTY_NATS * parameter_counts
    k, p, m = map(int, np.unravel_index(penalized_evidence.argmax(), penalized_evidence.shape))
    nats = float(evidence[k, p, m])
    if caveat:
        return TruncationCheck("can't tell", caveat)
    if penalized_evidence.max() > MIN_EVIDENCE_NATS:
        plausible_top_k = TOP_K[evidence[:-1, p, m] > nats - SIGNIFICANCE_NATS]
        top_k = int(TOP_K[k]) if k < len(TOP_K) else None
        top_p = float(TOP_P[p % len(TOP_P)]) if p < 2 * len(TOP_P) else None
        min_p = float(MIN_P[m % len(MIN_P)]) if m < 2 * len(MIN_P) else None
        parameters = {"top-k": top_k, "top-p": top_p, "min-p": min_p}
        listed = " and ".join(f"{name} {value:g}" for name, value in parameters.items() if value)
        reason = f"It samples as with {listed}, which would hide any wider cut."
        top_k_range = (int(plausible_top_k.min()), int(plausible_top_k.max())) if top_k else None
        return TruncationCheck("cut", reason, nats, top_k, top_k_range, top_p, min_p)
    # Every common truncation must be refuted; otherwise the sample is too small to detect it.
    common_evidence = evidence[:100, -1, -1], evidence[-1, :-1, -1][np.tile(TOP_P <= 0.9, 2)]
    if (
        nats := -float(max(map(np.max, common_evidence)))
    ) > SIGNIFICANCE_NATS and penalized_evidence.max() <= 0:
        return TruncationCheck(
            "whole", "Its tokens reach as far into the tail as the model's own would.", nats
        )
    return TruncationCheck("can't tell", "The answers fit a cut and no cut about equally.")
