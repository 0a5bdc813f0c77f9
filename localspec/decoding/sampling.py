"""Sampling from a row of logits: bias, penalties, grammar, top-k, top-p, min-p, temperature.

Tokens are sampled by the Gumbel-max trick, with noise that depends only on (seed, position, token).
So the target samples the same token however the rows were batched, and a draft model that uses the
same noise tends to sample that token too.
"""

import math
from collections.abc import Mapping, Sequence
from functools import cached_property

import numpy as np
from numpy.typing import NDArray

from localspec.config.sampling import Sampling
from localspec.decoding.grammar import GrammarState
from localspec.errors import ModelError

type Logits = NDArray[np.float32]
type TokenIds = NDArray[np.intp]
type Floats = NDArray[np.float64]

MAX_LOGIT_MARGIN = 5.0
"""`Row.contenders` omits a token this far below the maximum logit, unless it can be sampled."""

TOP_P_CANDIDATE_COUNT = 256
"""This many tokens usually contain the top-p set, and selecting them is faster than a full sort."""

_MIN_FLOAT32 = np.finfo(np.float32).min


class Sampler:
    """The sampling settings and the random number generator of one request."""

    def __init__(
        self,
        settings: Sampling,
        grammar: GrammarState | None = None,
        logit_bias: Mapping[int, float] | None = None,
        penalty_start: int = 0,
    ) -> None:
        """The penalties ignore the tokens before index `penalty_start`."""
        self.settings = settings
        self.grammar = grammar
        self._penalty_start = penalty_start
        self._bias = None
        if logit_bias:
            self._bias = np.array(list(logit_bias)), np.array(list(logit_bias.values()))
        self.seed = settings.resolve_seed().seed or 0
        self.rng = np.random.default_rng(self.seed)
        self._noise_key = int(self.rng.integers(2**64, dtype=np.uint64))

    def create_row(self, logits: Logits, tokens: Sequence[int]) -> Row:
        """Apply the bias, penalties and grammar to `logits`, for the token after `tokens`."""
        if self._bias:
            ids, biases = self._bias
            logits = logits.copy()
            logits[ids] += biases
        logits = self._apply_penalties(logits, tokens)
        mask = self.grammar.compute_mask(logits, tokens) if self.grammar else None
        row = Row(logits if mask is None else np.where(mask, logits, -np.inf), len(tokens), self)
        if mask is not None and row.logits[row.likeliest] == -np.inf:
            # The grammar leaves only tokens with a bias of -inf, or that a draft model lacks.
            row = Row(np.where(mask, np.zeros_like(logits), -np.inf), len(tokens), self)
        if not math.isfinite(row.logits[row.likeliest]):
            raise ModelError("a model returned logits that are not finite; its file may be corrupt")
        return row

    def noise(self, position: int, ids: TokenIds) -> Floats:
        """Standard Gumbel noise, from SplitMix64's output at index (position, token)."""
        state = (ids.astype(np.uint64) + (position << 32)) * 0x9E3779B97F4A7C15 + self._noise_key
        state = (state ^ state >> 30) * 0xBF58476D1CE4E5B9
        state = (state ^ state >> 27) * 0x94D049BB133111EB
        uniform: Floats = (((state ^ state >> 31) >> 12) + 0.5) * 2.0**-52
        return -np.log(-np.log(uniform))

    def _apply_penalties(self, logits: Logits, tokens: Sequence[int]) -> Logits:
        settings = self.settings
        repeat_penalty = settings.repeat_penalty
        if repeat_penalty == 1 and not (settings.presence_penalty or settings.frequency_penalty):
            return logits
        start = max(len(tokens) - settings.repeat_last_n, self._penalty_start)
        if start >= len(tokens):
            return logits
        ids, counts = np.unique(tokens[start:], return_counts=True)
        logits = logits.copy()
        logits[ids] *= np.where(logits[ids] > 0, 1 / repeat_penalty, repeat_penalty)
        logits[ids] -= counts * settings.frequency_penalty + settings.presence_penalty
        return logits


class Row:
    """One row of a batch's logits, with the distributions that are computed lazily from it."""

    def __init__(self, logits: Logits, position: int, sampler: Sampler) -> None:
        self.logits = logits
        self.position = position
        self.sampler = sampler
        self.likeliest = int(logits.argmax())
        """The argmax token."""

    @cached_property
    def pick(self) -> int:
        """The sampled token. It is the same for the same logits, seed and position."""
        ids, scores = self._candidates
        if len(ids) == 1:
            return int(ids[0])
        return int(ids[(scores + self.sampler.noise(self.position, ids)).argmax()])

    @cached_property
    def softmax(self) -> Logits:
        """Probabilities at temperature 1, after penalties and grammar and before truncation."""
        weights: Logits = np.exp(self.logits - self.logits[self.likeliest])
        weights /= weights.sum()
        return weights

    @cached_property
    def distribution(self) -> Floats:
        """For each token of the vocabulary, the probability that `pick` is that token."""
        ids, scores = self._candidates
        weights = np.exp(scores)
        distribution = np.zeros(len(self.logits))
        distribution[ids] = weights / weights.sum()
        return distribution

    def log_probability(self, token: int) -> float:
        """The logprob of `token` under `softmax`, also where the probability underflows."""
        margin = float(self.logits[token]) - float(self.logits[self.likeliest])
        return margin + math.log(self.softmax[self.likeliest])

    def rank(self, token: int) -> int:
        """The 1-based rank of `token` by logit. Ties rank by token ID, as in greedy sampling."""
        before, after = self.logits[:token], self.logits[token:]
        logit = self.logits[token]
        return 1 + int(np.count_nonzero(before >= logit) + np.count_nonzero(after > logit))

    def contenders(self, count: int) -> tuple[list[int], Floats]:
        """The top `count` candidates after noise, and their logit margins to the first."""
        ids = candidate_ids = self._candidates[0]
        max_logit = self.logits[self.likeliest]
        cutoff = self.logits[candidate_ids].min() if len(candidate_ids) > 1 else max_logit
        if len(candidate_ids) < count:
            ids = self._find_tokens_above(float(min(cutoff, max_logit - MAX_LOGIT_MARGIN)))
            ids = ids[find_top_k(self.logits[ids], count)] if len(ids) > count else ids
        margins = self.logits[ids].astype(np.float64)
        if len(candidate_ids) > 1:
            # A token truncated here is probably truncated by the target too, whatever its noise.
            noise = self.sampler.settings.temp * self.sampler.noise(self.position, ids)
            margins += np.where(margins >= cutoff, noise, np.minimum(noise, 0))
        order = find_top_k(margins, count)
        margins = margins[order]
        return ids[order].tolist(), margins - margins[0]

    @cached_property
    def _candidates(self) -> tuple[TokenIds, Floats]:
        """The tokens that survive truncation, and their logits scaled by temperature."""
        settings = self.sampler.settings
        logits = self.logits
        max_logit = logits[self.likeliest]
        if settings.temp == 0 or (
            settings.min_p
            and len(self._find_tokens_above(max_logit + math.log(settings.min_p))) == 1
        ):
            return np.array([self.likeliest]), np.zeros(1)
        truncates = settings.top_k or settings.top_p < 1 or settings.min_p
        ids = self._truncate_vocabulary() if truncates else np.arange(len(logits))
        return ids, (logits[ids].astype(np.float64) - max_logit) / max(settings.temp, 1e-9)

    def _find_tokens_above(self, threshold: float) -> TokenIds:
        """The tokens with a logit of at least `threshold`."""
        return (self.logits >= threshold).nonzero()[0]

    def _truncate_vocabulary(self) -> TokenIds:
        """The tokens that pass top-k, top-p and min-p, in descending order of logit."""
        settings = self.sampler.settings
        logits = self.logits
        if 0 < settings.top_k < len(logits):
            ids = find_top_k(logits, settings.top_k)
            probabilities = np.exp(logits[ids] - logits[self.likeliest])
            probabilities /= probabilities.sum()
        else:
            # Tokens below the threshold sum to less than 1 - top_p, so they need no sorting.
            probabilities = self.softmax
            threshold = max(
                (1 - settings.top_p) / len(probabilities),
                settings.min_p * probabilities[self.likeliest],
            )
            ids = np.flatnonzero(probabilities >= threshold)
            if len(ids) > 4 * TOP_P_CANDIDATE_COUNT:
                top_ids = find_top_k(logits, TOP_P_CANDIDATE_COUNT)
                if probabilities[top_ids].sum() > settings.top_p + 1e-3:
                    ids = top_ids
            ids = ids[np.argsort(-logits[ids], kind="stable")]
            probabilities = probabilities[ids]
        keep_count = int(np.count_nonzero(probabilities >= settings.min_p * probabilities[0]))
        if settings.top_p < 1:
            top_p_count = int(probabilities.cumsum().searchsorted(settings.top_p)) + 1
            keep_count = min(keep_count, top_p_count)
        return ids[:keep_count]


def find_top_k(logits: Logits | Floats, k: int) -> TokenIds:
    """The IDs of the `k` largest logits above -inf, in descending order, in one linear scan.

    With `logits` reshaped to a matrix, they are in the `k` columns with the largest maxima, or in
    the remainder that fills no whole row.
    """
    column_count = max(2048, 16 * k)
    if len(logits) < 2 * column_count:
        order = np.argsort(-logits, kind="stable")[:k]
        return order if logits[order[-1]] > -np.inf else order[logits[order] > -np.inf]
    matrix_size = len(logits) // column_count * column_count
    column_maxima = logits[:matrix_size].reshape(-1, column_count).max(axis=0)
    threshold = max(np.partition(column_maxima, -k)[-k], _MIN_FLOAT32)
    columns = (column_maxima >= threshold).nonzero()[0]
    ids = (np.arange(0, matrix_size, column_count)[:, None] + columns).ravel()
    if matrix_size < len(logits):
        ids = np.concatenate([ids, np.arange(matrix_size, len(logits))])
    top_ids: TokenIds = ids[logits[ids] >= threshold]
    return top_ids[np.argsort(-logits[top_ids], kind="stable")[:k]]
