"""Renders an answer as tokens, each styled by its source."""

from bisect import bisect_right
from collections.abc import Sequence
from functools import lru_cache
from itertools import accumulate

from rich.cells import cell_len, chop_cells
from rich.segment import Segment
from rich.style import Style
from rich.text import Text
from textual.strip import Strip

from localspec.chat.conversation import TokenInfo
from localspec.chat.widgets.palette import SOURCE_LABELS, Palette
from localspec.system.escaping import escape_control_characters

type TokenLine = list[tuple[int, str]]
"""For each token on a line: its index, and the part of its text on that line."""

_SELECTED_STYLE = Style(bold=True)


def wrap_tokens(
    tokens: Sequence[TokenInfo], width: int, selected_index: int | None
) -> list[TokenLine]:
    lines: list[TokenLine] = [[]]
    used_width = 0
    for index, token in enumerate(tokens):
        for part, part_width in _split_token(token.text, index == selected_index, width):
            if used_width + part_width > width:
                lines.append([])
                used_width = 0
            lines[-1].append((index, part))
            used_width = width + 1 if part.endswith(("↵", "↵⟧")) else used_width + part_width
    return lines


def render_tokens(
    tokens: Sequence[TokenInfo], width: int, selected_index: int | None, palette: Palette
) -> list[Strip]:
    def get_style(index: int) -> Style:
        style = palette.get_source_style(tokens[index].source)
        return style + _SELECTED_STYLE if index == selected_index else style

    return [
        Strip([Segment(part, get_style(index)) for index, part in line])
        for line in wrap_tokens(tokens, width, selected_index)
    ]


def find_token_index(line: TokenLine, x: int) -> int | None:
    part_index = bisect_right(list(accumulate(cell_len(part) for _, part in line)), x)
    return line[min(part_index, len(line) - 1)][0] if line else None


def find_line_index(tokens: Sequence[TokenInfo], width: int, selected_index: int) -> int:
    lines = wrap_tokens(tokens, width, selected_index)
    return next((y for y, line in enumerate(lines) if line and line[-1][0] >= selected_index), 0)


def format_legend(tokens: Sequence[TokenInfo], palette: Palette) -> Text:
    text = Text()
    for source in dict.fromkeys([*SOURCE_LABELS, *(token.source for token in tokens)]):
        text.append(SOURCE_LABELS.get(source, source), palette.get_source_style(source))
        text.append(f" {sum(token.source == source for token in tokens)}   ")
    return text


def describe_token(token: TokenInfo) -> str:
    details = [
        f"{token.text!r}: {SOURCE_LABELS.get(token.source, token.source)}",
        f"p {token.probability:.3g}",
        f"rank {token.rank}",
        "the target's pick"
        if token.target_text is None
        else f"the target's pick was {token.target_text!r}",
    ]
    if token.top_text not in (None, token.target_text):
        details.append(f"likeliest {token.top_text!r}")
    return " · ".join(details)


@lru_cache(maxsize=8192)
def _split_token(text: str, is_selected: bool, width: int) -> list[tuple[str, int]]:
    """(text, width in cells) for each line of a token. Incomplete UTF-8 is displayed as ◌."""
    display_text = (
        escape_control_characters(text)
        .replace("\t", "    ")
        .replace("\n", "↵\n")
        .removesuffix("\n")
        or "◌"
    )
    lines = (f"⟦{display_text}⟧" if is_selected else display_text).split("\n")
    return [(part, cell_len(part)) for line in lines for part in chop_cells(line, width)]
