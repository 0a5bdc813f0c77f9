"""Ends a JSON number where the model tries to end it with a token that the schema forbids.

After an object's last property, a model often prefers a comma. If masking only removed that comma,
the most probable remaining token would be another digit, at every step.
"""

import re
from collections.abc import Sequence

import numpy as np

from localspec.plugin import Mask

_DIGIT_GROUP = re.compile(rb"(?<![\d.])\d{1,3}\Z")
"""A comma after these digits may be a thousands separator, and then more digits should follow."""


class NumberTerminator:
    def __init__(self, pieces: Sequence[bytes]) -> None:
        self._pieces = pieces
        self._non_digit_mask = np.array([not piece[:1].isdigit() for piece in pieces])
        self._closing_tokens = [
            token for token, piece in enumerate(pieces) if piece in (b"}", b"]")
        ]

    def refine_mask(self, mask: Mask, preferred_token: int, recent_tokens: Sequence[int]) -> Mask:
        """Remove digits from `mask` if the masked `preferred_token` would end a final number."""
        text = b"".join(self._pieces[token] for token in recent_tokens)
        preferred_piece = self._pieces[preferred_token]
        if (
            not text[-1:].isdigit()
            or preferred_piece[:1].isdigit()
            or not mask[self._closing_tokens].any()
        ):
            return mask
        if preferred_piece == b"," and _DIGIT_GROUP.search(text):
            return mask
        return mask & self._non_digit_mask
