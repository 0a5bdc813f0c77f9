"""A number ends where the model tries to end it."""

import numpy as np
import pytest

from localspec_grammar.termination import NumberTerminator

PIECES = [bytes([byte]) for byte in range(256)]


@pytest.mark.parametrize(
    ("text", "preferred", "allowed", "expected"),
    [
        (b": 709037", b",", b"01\n}", b"\n}"),
        (b": 1.25", b",", b"01]", b"]"),
        (b": 25", b".", b"01}", b"}"),
        (b": 709", b",", b"01}", b"01}"),  # a thousands separator
        (b": 1234", b"9", b"01}", b"01}"),  # a digit that is out of range
        (b": 1234", b".", b"01,", b",01"),  # a required property follows
        (b": ", b'"', b"01]", b"01]"),
    ],
)
def test_digits_are_masked_only_when_the_model_ends_the_number(text, preferred, allowed, expected):
    mask = np.isin(np.arange(256), list(allowed))
    refined = NumberTerminator(PIECES).refine_mask(mask, preferred[0], list(text))
    assert bytes(np.flatnonzero(refined).tolist()) == expected
