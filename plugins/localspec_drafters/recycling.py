"""Token Recycling: drafts the target's top tokens from the last time that a context occurred.

Every row of a batch has next-token logits, whether or not its draft token is accepted. So this can
propose tokens that never occurred in the sequence, which prompt lookup can't.
"""

import math
import sys
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from localspec.plugin import Guess, Logits, Path, Propose

TOP_K = 4
"""The number of candidate tokens that are stored for each context."""

CONTEXT_PRIORS = {2: 0.35, 1: 0.2}
"""The stored context lengths, each with the total probability that its candidates get."""

BUCKET_COUNT = 1024
"""The top-k search puts each token in the bucket `token % BUCKET_COUNT`."""

MAX_ENTRIES = 16_000
"""Above this many contexts, the least recently updated half is evicted."""


class RecyclingDrafter:
    name = "recycling"
    cost = 0.0
    capacity = sys.maxsize

    def __init__(self) -> None:
        self._candidates: dict[Path, tuple[list[int], list[float]]] = {}
        """The candidate tokens and their logits for each context, in order of last update."""

    def guess(
        self, tokens: Sequence[int], paths: Sequence[Path], propose: Propose
    ) -> Sequence[Sequence[Guess]]:
        return [self._propose_tokens((*tokens[-2:], *path)) for path in paths]

    def learn_from(self, tokens: Sequence[int], paths: Sequence[Path], logits: Logits) -> None:
        """`paths` has the most probable first, so it is reversed to give those precedence."""
        token_ids = _find_top_tokens(logits)
        top_logits = np.take_along_axis(logits, token_ids, 1)
        entries = zip(paths, token_ids.tolist(), top_logits.tolist(), strict=True)
        for path, candidates, candidate_logits in reversed(list(entries)):
            for length in CONTEXT_PRIORS:
                context = (*tokens[-2:], *path)[-length:]
                self._candidates.pop(context, None)  # moves it to the end
                self._candidates[context] = candidates, candidate_logits
        if len(self._candidates) > MAX_ENTRIES:
            self._candidates = dict(list(self._candidates.items())[MAX_ENTRIES // 2 :])

    def _propose_tokens(self, suffix: Path) -> list[Guess]:
        for length, prior in CONTEXT_PRIORS.items():
            if entry := self._candidates.get(suffix[-length:]):
                candidates, candidate_logits = entry
                weights = [math.exp(logit - max(candidate_logits)) for logit in candidate_logits]
                scale = prior / sum(weights)
                ranked = sorted(zip(weights, candidates, strict=True), reverse=True)
                return [Guess(token, scale * weight) for weight, token in ranked if weight > 0.05]
        return []


def _find_top_tokens(logits: Logits) -> NDArray[np.intp]:
    """An approximate top-k for each row: the argmax of each of the TOP_K best buckets.

    It reads `logits` once. The last `vocabulary_size % bucket_count` tokens, which are usually
    control or padding tokens, are skipped.
    """
    row_count, vocabulary_size = logits.shape
    bucket_count = min(vocabulary_size, BUCKET_COUNT)
    searched_size = vocabulary_size - vocabulary_size % bucket_count
    buckets = logits[:, :searched_size].reshape(row_count, -1, bucket_count)
    top_buckets = buckets.max(axis=1).argpartition(-min(TOP_K, bucket_count))[:, -TOP_K:]
    offsets = buckets[np.arange(row_count)[:, None], :, top_buckets].argmax(-1)
    token_ids: NDArray[np.intp] = offsets * bucket_count + top_buckets
    return token_ids
