"""Runs grammars over a vocabulary of single bytes, with no model."""

from functools import cache

from localspec.plugin import find_grammars

STOP_TOKEN = 256


class ByteLexicon:
    def pieces(self):
        return [bytes([byte]) for byte in range(256)] + [b""]

    def stops(self):
        return [STOP_TOKEN]

    def encode(self, text):
        return list(text.encode())


@cache
def get_byte_compiler():
    return find_grammars().compiler(ByteLexicon())


def compile_acceptor(form):
    """Return a predicate: whether the masks of `form` allow a text and then the stop token."""
    matcher = get_byte_compiler()(form)

    def accepts_text(text):
        data = text.encode()
        length = 0
        while length < len(data) and matcher.allowed()[data[length]]:
            matcher.advance([data[length]])
            length += 1
        is_accepted = length == len(data) and bool(matcher.allowed()[STOP_TOKEN])
        matcher.rewind(length)
        return is_accepted

    return accepts_text
