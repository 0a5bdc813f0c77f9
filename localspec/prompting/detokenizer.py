"""Incremental detokenizer: detokenize a stream of token bytes into text that is never retracted.

`runtime.vocabulary` maps each token ID to its bytes.
"""

import codecs
import re
from collections.abc import Collection, Sequence

from localspec.prompting.reasoning import (
    CONTENT_TERMINATORS,
    HARMONY_CHANNEL,
    HARMONY_END,
    HARMONY_MESSAGE,
    HARMONY_RECIPIENT,
    HARMONY_START,
    REASONING_DELIMITERS,
    REASONING_OPENING_TAGS,
    find_reasoning_closer,
)


def find_first_marker(text: str, markers: Sequence[str], start: int = 0) -> int:
    """The offset of the first marker from `start`, else of a suffix of `text` that is a marker's
    prefix, else `len(text)`."""
    if offsets := [offset for marker in markers if (offset := text.find(marker, start)) >= 0]:
        return min(offsets)
    suffix_offsets = range(max(start, len(text) - max(map(len, markers), default=0)), len(text))
    for offset in suffix_offsets:
        if any(marker.startswith(text[offset:]) for marker in markers):
            return offset
    return len(text)


class Detokenizer:
    """Emits complete UTF-8 characters, buffers a partial stop string, and separates reasoning
    from content. Stop strings apply only to the content."""

    def __init__(
        self, stop_strings: Sequence[str], prompt_end: str | None, call_triggers: Sequence[str] = ()
    ) -> None:
        """`prompt_end` is the prompt's last text, which may open the reasoning. If it is None, all
        output is content. A string in `call_triggers` also ends the reasoning, and is content."""
        self.stopped = False
        """Whether a stop string has matched."""
        self._stop_strings = stop_strings
        self._call_triggers = call_triggers
        self._utf8_decoder = codecs.getincrementaldecoder("utf-8")(errors="replace")
        self._reasoning_closer = find_reasoning_closer(prompt_end or "")
        """None outside the reasoning."""
        self._expected_openers: Collection[str] | None = (
            None if prompt_end is None else REASONING_OPENING_TAGS
        )
        """Unless None, the next text may be one of these openers, or a harmony header."""
        self._terminators = [
            terminator
            for key, terminator in CONTENT_TERMINATORS.items()
            if key in (prompt_end or "")
        ]
        """Markers that end a content message, and are removed from it."""
        self._strips_whitespace = bool(self._reasoning_closer)
        self._buffer = ""

    def add_bytes(self, data: bytes, *, last: bool = False) -> tuple[str, str]:
        """Return the new content and the new reasoning. `last` flushes the buffer."""
        self._buffer += self._utf8_decoder.decode(data, last)
        content = reasoning = ""
        while self._reasoning_closer or self._consume_prefix(last):
            if self._reasoning_closer:
                text, marker = self._consume_until_marker(
                    [self._reasoning_closer, *self._call_triggers], last
                )
                reasoning += text
                if marker in self._call_triggers:
                    self._buffer = marker + self._buffer
            else:
                text, marker = self._consume_until_marker(
                    [*self._stop_strings, *self._terminators], last
                )
                content += text
                self.stopped = marker in self._stop_strings
            if not marker or self.stopped:
                break
            self._reasoning_closer = None
            self._expected_openers = ()
            self._strips_whitespace = True
        return content, reasoning

    def _consume_prefix(self, last: bool) -> bool:
        """Remove a leading opener or header. Return False while the buffer may hold part of one."""
        if self._expected_openers is None:
            return True
        text = self._buffer.lstrip()
        header_prefixes = (
            (HARMONY_CHANNEL, HARMONY_START)
            if HARMONY_END in self._terminators
            else (HARMONY_CHANNEL,)
        )
        if text.startswith(header_prefixes):
            if HARMONY_MESSAGE in text:
                self._consume_header(text)
            elif not last:
                return False
            else:
                self._buffer = ""
        elif opener := next(filter(text.startswith, self._expected_openers), None):
            self._buffer = text.removeprefix(opener)
            self._strips_whitespace = True
            self._reasoning_closer = REASONING_DELIMITERS[opener]
        elif not last and any(
            marker.startswith(text) for marker in (*self._expected_openers, *header_prefixes)
        ):
            return False
        self._expected_openers = None
        return True

    def _consume_header(self, text: str) -> None:
        """A tool call keeps its header from the recipient on, for the call parser. The analysis
        channel is reasoning, and so is a message to a built-in tool, which is never executed."""
        header, _, self._buffer = text.partition(HARMONY_MESSAGE)
        self._strips_whitespace = True
        self._terminators = [HARMONY_END]
        if HARMONY_RECIPIENT in header:
            self._buffer = text[header.index(HARMONY_RECIPIENT) :]
        elif re.search(r"\banalysis\b|\bto=(?!assistant)", header):
            self._reasoning_closer = HARMONY_END

    def _consume_until_marker(self, markers: Sequence[str], last: bool) -> tuple[str, str]:
        """Return the text before the first complete or partial marker, and the marker if it is
        complete."""
        text = self._buffer.lstrip() if self._strips_whitespace else self._buffer
        self._strips_whitespace = self._strips_whitespace and not text
        offset = find_first_marker(text, markers)
        matches = (marker for marker in markers if text.startswith(marker, offset))
        if marker := min(matches, default=""):
            self._buffer = text[offset + len(marker) :]
            return text[:offset], marker
        offset = len(text) if last else offset
        self._buffer = text[offset:]
        return text[:offset], ""
