import numpy as np
import pytest

from localspec_drafters import recycling
from localspec_drafters.lookup import LookupDrafter
from localspec_drafters.recycling import RecyclingDrafter


def propose_token_ids(drafter, tokens, *paths):
    proposals = drafter.guess(tokens, [(), *paths], None)
    return [[draft.token for draft in proposal] for proposal in proposals]


def test_lookup_uses_the_longest_match_at_each_path():
    sequence = [1, 2, 3, 4, 5, 9, 3, 7, 1, 2, 3]
    assert propose_token_ids(LookupDrafter(), sequence, (4,), (4, 5), (8,)) == [[4], [5], [9], []]


def test_lookup_proposes_the_most_frequent_continuation_first():
    assert propose_token_ids(LookupDrafter(), [1, 5, 1, 5, 2, 1, 6, 3, 1]) == [[5, 6]]


def test_lookup_confidence_increases_with_match_length():
    sequences = [[*range(20), 99, *range(10 - length, 10)] for length in (1, 3, 9)]
    short, medium, long = (
        LookupDrafter().guess(sequence, [()], None)[0][0].confidence for sequence in sequences
    )
    assert short < medium < long


def test_lookup_drops_the_index_of_a_previous_sequence():
    lookup = LookupDrafter()
    assert propose_token_ids(lookup, [1, 2, 1]) == [[2]]
    assert propose_token_ids(lookup, [3, 4, 5, 1]) == [[]]


def build_logits(*rows, vocabulary_size=5000):
    """One row of logits for each list in `rows`, with its tokens in descending order."""
    logits = np.full((len(rows), vocabulary_size), -np.inf, np.float32)
    for row, tokens in zip(logits, rows, strict=True):
        row[tokens] = -np.arange(len(tokens)) / 2
    return logits


@pytest.mark.parametrize("vocabulary_size", [60, 5000, 151936])
def test_recycling_proposes_top_tokens_from_rejected_paths_too(vocabulary_size):
    drafter = RecyclingDrafter()
    drafter.learn_from(
        [1, 2], [(), (3,)], build_logits([30, 20, 10], [50], vocabulary_size=vocabulary_size)
    )
    assert propose_token_ids(drafter, [9, 2], (3,), (4,)) == [[30, 20, 10], [50], []]


def test_recycling_prefers_a_two_token_context_with_higher_confidence():
    drafter = RecyclingDrafter()
    drafter.learn_from([1, 2], [()], build_logits([10]))
    drafter.learn_from([5, 2], [()], build_logits([20]))
    (bigram,), (unigram,) = (
        drafter.guess(sequence, [()], None)[0] for sequence in ([1, 2], [9, 2])
    )
    assert (bigram.token, unigram.token) == (10, 20)
    assert bigram.confidence > unigram.confidence


def test_recycling_evicts_the_least_recently_updated_contexts(monkeypatch):
    monkeypatch.setattr(recycling, "MAX_ENTRIES", 20)
    drafter = RecyclingDrafter()
    for token in range(100):
        drafter.learn_from([0, token], [(), (500,)], build_logits([token], [7]))
        assert propose_token_ids(drafter, [999, 500]) == [[7]]
    assert (propose_token_ids(drafter, [0, 99]), propose_token_ids(drafter, [0, 50])) == (
        [[99]],
        [[]],
    )


def test_lookup_incremental_index_equals_a_new_index():
    rng = np.random.default_rng(0)
    reused = LookupDrafter()
    sequence = []
    for _ in range(200):
        sequence = (
            sequence[: max(len(sequence) - rng.choice([0, 3, 20]), 0)]
            + rng.integers(3, size=9).tolist()
        )
        paths = [(), (0,), (1, 2)]
        assert reused.guess(sequence, paths, None) == LookupDrafter().guess(sequence, paths, None)
