"""Prompt lookup: drafts the tokens that followed earlier matches of the longest suffix n-gram."""

import sys
from collections.abc import Sequence

from localspec.plugin import Guess, Path, Propose, shared_prefix

NGRAM_PRIORS = {1: 0.25, 2: 0.45, 3: 0.6, 4: 0.72, 6: 0.83, 9: 0.9, 14: 0.95}
"""The indexed n-gram lengths, each with the prior probability that a continuation repeats."""

_MAX_NGRAM_LENGTH = max(NGRAM_PRIORS)


class LookupDrafter:
    name = "lookup"
    cost = 0.0
    capacity = sys.maxsize

    def __init__(self) -> None:
        self._tokens: list[int] = []
        self._continuations: dict[Path, list[int]] = {}

    def guess(
        self, tokens: Sequence[int], paths: Sequence[Path], propose: Propose
    ) -> Sequence[Sequence[Guess]]:
        if () in paths:
            self._update_index(tokens)
        return [self._propose_tokens((*tokens[-_MAX_NGRAM_LENGTH:], *path)) for path in paths]

    def _update_index(self, tokens: Sequence[int]) -> None:
        """Roll the index back to the prefix that it shares with `tokens`, and add the rest."""
        shared_length = shared_prefix(self._tokens, tokens)
        if shared_length < len(self._tokens) / 2:
            self._tokens = []
            self._continuations = {}
        while len(self._tokens) > shared_length:
            self._tokens.pop()
            for ngram in self._list_suffix_ngrams():
                self._continuations[ngram].pop()
                if not self._continuations[ngram]:
                    del self._continuations[ngram]
        for token in tokens[len(self._tokens) :]:
            for ngram in self._list_suffix_ngrams():
                self._continuations.setdefault(ngram, []).append(token)
            self._tokens.append(token)

    def _list_suffix_ngrams(self) -> list[Path]:
        suffix = tuple(self._tokens[-_MAX_NGRAM_LENGTH:])
        return [suffix[-length:] for length in NGRAM_PRIORS if length <= len(suffix)]

    def _propose_tokens(self, suffix: Path) -> list[Guess]:
        continuations: list[int] = []
        prior = 0.0
        for length in NGRAM_PRIORS:
            if length > len(suffix) or suffix[-length:] not in self._continuations:
                break
            continuations = self._continuations[suffix[-length:]]
            prior = NGRAM_PRIORS[length]
        recent = continuations[:-9:-1]
        most_frequent = sorted(dict.fromkeys(recent), key=recent.count, reverse=True)[:2]
        # A pseudo-count: one occurrence has the probability `prior`, and more raise it.
        pseudo_count = (1 - prior) / prior if prior else 0.0
        return [
            Guess(token, recent.count(token) / (len(recent) + pseudo_count))
            for token in most_frequent
        ]
