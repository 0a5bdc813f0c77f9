import numpy as np
import pytest

from localspec import Sampling, UsageError
from localspec.decoding.sampling import Sampler
from localspec.plugin import Fork, Guess, find_rule


def list_accepted_tokens(accept, probabilities, *, from_draft_model=True):
    """The token IDs that the rule `accept` accepts as draft tokens, with greedy sampling."""
    row = Sampler(Sampling(temp=0)).create_row(np.log(probabilities, dtype=np.float32), [0])
    draft_tokens = [
        Guess(token, 1, row if from_draft_model else None) for token in range(len(probabilities))
    ]
    return [
        draft.token
        for draft in draft_tokens
        if find_rule(accept).decide(row, Fork(None, [draft])) == draft.token
    ]


PROBABILITIES = [0.05, 0.5, 0.3, 0.1, 0.05]


@pytest.mark.parametrize(
    ("accept", "expected"),
    [
        ("exact", [1]),
        ("top-k:1", [1]),
        ("top-k:3", [1, 2, 3]),
        ("TOP-K:4", [0, 1, 2, 3]),
        ("top-k:3:0.5", [1, 2]),
        ("threshold:0.2", [1, 2]),
        ("threshold:0.9", [1]),
        ("typical", [1, 2, 3]),
    ],
)
def test_each_rule_accepts_the_tokens_in_its_definition(accept, expected):
    assert list_accepted_tokens(accept, PROBABILITIES) == expected


def test_typical_threshold_falls_as_entropy_rises():
    assert list_accepted_tokens("typical", [0.95, 0.05]) == [0]
    assert len(list_accepted_tokens("typical", [0.05] * 20)) == 20


@pytest.mark.parametrize("accept", ["top-k:3", "threshold:0.01", "typical"])
def test_model_free_draft_tokens_are_not_relaxed(accept):
    assert list_accepted_tokens(accept, PROBABILITIES, from_draft_model=False) == [1]


@pytest.mark.parametrize(
    "accept", ["", "best", "top-k", "top-k:0", "top-k:x", "top-k:2:3", "threshold:nan", "exact:1"]
)
def test_invalid_rule_raises_usage_error(accept):
    with pytest.raises(UsageError, match="acceptance rule"):
        find_rule(accept)
