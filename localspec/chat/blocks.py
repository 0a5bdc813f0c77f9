"""Closes open Markdown blocks, so that later messages aren't parsed as their content."""

import re

from markdown_it import MarkdownIt
from markdown_it.token import Token

_PARSER = MarkdownIt("commonmark").disable("inline")
_HTML_BLOCK_DELIMITERS = {
    r"<(pre|script|style|textarea)\b": r"</\1>",
    r"<!--": "-->",
    r"<\?": "?>",
    r"<!\[CDATA\[": "]]>",
    r"<![A-Z]": ">",
}
"""The start and end of each CommonMark HTML block that a blank line doesn't end."""


def close_block(text: str) -> str:
    """`text`, with the end of any code fence or HTML block that it leaves open."""
    if not (block := _parse_last_block(text)) or not block.map:
        return text
    opening_line = re.split(r"\r\n?|\n", text)[block.map[0]]
    if block.type == "fence":
        prefix = opening_line.partition(block.markup)[0]
        end = block.markup
    elif block.type == "html_block":
        html = block.content.lstrip()
        ends = (
            match.expand(end_template)
            for start_pattern, end_template in _HTML_BLOCK_DELIMITERS.items()
            if (match := re.match(start_pattern, html, re.I))
        )
        end = next(ends, "")
        prefix = opening_line.partition("<")[0]
    else:
        return text
    # The prefix keeps the line inside the block's quotes and list items.
    closed = text.removesuffix("\n") + "\n" + re.sub(r"[^>\s]", " ", prefix) + end
    # After a block that was closed already, the added line would start a new one.
    last_block = _parse_last_block(closed)
    return (
        closed
        if end and last_block and last_block.map and last_block.map[0] == block.map[0]
        else text
    )


def _parse_last_block(text: str) -> Token | None:
    return next((token for token in reversed(_PARSER.parse(text)) if token.map), None)
