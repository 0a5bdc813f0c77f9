"""Renders Markdown in cached fragments, so a streaming answer re-renders only its last one."""

import re
from collections.abc import Iterator
from functools import lru_cache
from typing import ClassVar, override

from markdown_it import MarkdownIt
from markdown_it.token import Token
from rich.console import Console, ConsoleOptions, RenderableType, RenderResult
from rich.markdown import CodeBlock, Heading, Markdown
from rich.syntax import Syntax
from rich.text import Text
from textual.strip import Strip

from localspec.chat.widgets.palette import Palette
from localspec.system.escaping import escape_control_characters

FRAGMENT_LINE_COUNT = 6
"""During streaming, a code block or list is split into fragments of this many lines."""

_FENCE_PATTERN = re.compile(r"\s*(`{3,}(?=[^`]*$)|~{3,})")
_LIST_ITEM_PATTERN = re.compile(r"([-*+]|\d+[.)]) ")
# These rules would remove or alter text that a model usually means literally.
_PARSER = MarkdownIt("js-default").disable(["reference", "entity", "escape", "autolink", "image"])


class _UnpaddedCodeBlock(CodeBlock):
    @override
    def __rich_console__(self, console: Console, options: ConsoleOptions) -> RenderResult:
        code = str(self.text).removesuffix("\n")
        yield Syntax(code, self.lexer_name, theme=self.theme, word_wrap=True, padding=(0, 1))


class _LeftAlignedHeading(Heading):
    LEVEL_ALIGN: ClassVar = {}


class _ChatMarkdown(Markdown):
    elements: ClassVar = {
        **Markdown.elements,
        "fence": _UnpaddedCodeBlock,
        "code_block": _UnpaddedCodeBlock,
        "heading_open": _LeftAlignedHeading,
    }

    def __init__(self, source: str, code_theme: str) -> None:
        self.markup = source
        self.parsed = _PARSER.parse(source)
        self.hyperlinks = False
        self.code_theme = self.inline_code_theme = code_theme
        self.justify = None
        self.style = "none"
        self.inline_code_lexer = None
        for parent in self.parsed:
            _preserve_literal_markup(parent.children or [])


def _preserve_literal_markup(tokens: list[Token]) -> None:
    """Make soft breaks hard, and treat the delimiters in 2*3*4 and __init__ as text."""
    literal_stack: list[bool] = []
    for previous, token in zip([Token("text", "", 0), *tokens], tokens, strict=False):
        token.type = token.type.replace("softbreak", "hardbreak")
        if token.tag in ("em", "strong"):
            if token.nesting > 0:
                is_intraword = re.search(r"[0-9A-Za-z)\\]$", previous.content)
                literal_stack.append(bool(is_intraword) or "_" in token.markup)
            if literal_stack[-1] if token.nesting > 0 else literal_stack.pop():
                token.type = "text"
                token.tag = ""
                token.content = token.markup
                token.nesting = 0


def render_strips(renderable: RenderableType, width: int, palette: Palette) -> list[Strip]:
    options = palette.console.options.update_width(width)
    return Strip.from_lines(palette.console.render_lines(renderable, options, pad=False))


def render_markdown(text: str, width: int, palette: Palette, *, is_streaming: bool) -> list[Strip]:
    lines: list[Strip] = []
    for source, needs_gap in _split_fragments(escape_control_characters(text), is_streaming):
        if needs_gap and lines:
            lines.append(Strip([]))
        lines += render_fragment(source, width, palette)
    return lines


def find_last_code_block(text: str) -> str | None:
    blocks = [token.content for token in _PARSER.parse(text) if token.type == "fence"]
    return blocks[-1] if blocks else None


@lru_cache(maxsize=512)
def render_fragment(source: str, width: int, palette: Palette) -> list[Strip]:
    document = _ChatMarkdown(source, palette.code_theme)
    # A paragraph would lose its indentation, which unfenced code needs.
    if (
        document.parsed
        and document.parsed[0].type == "paragraph_open"
        and "\n    " in document.parsed[1].content
    ):
        return render_strips(Text(source.rstrip()), width, palette)
    lines = render_strips(document, width, palette)
    rendered_text = "".join(line.text for line in lines)
    source_text = "".join(
        _LIST_ITEM_PATTERN.sub("", line)
        for line in source.split("\n")
        if not _FENCE_PATTERN.match(line)
    )
    # Rendering can drop text, such as the cells of a table row that is longer than the header.
    if sum(map(str.isalnum, rendered_text)) < sum(map(str.isalnum, source_text)):
        return render_strips(Text(source), width, palette)
    return lines[1:] if lines and not lines[0].text and not _FENCE_PATTERN.match(source) else lines


def _split_fragments(text: str, is_streaming: bool) -> Iterator[tuple[str, bool]]:
    """Yield independently renderable fragments, each with whether a blank line precedes it."""
    fragment: list[str] = []
    needs_gap = False
    opening_line = fence = ""
    for line in text.split("\n"):
        is_full = is_streaming and len(fragment) > FRAGMENT_LINE_COUNT
        if fence:
            if line.strip().startswith(fence) and not line.strip().strip(fence[0]):
                fence = ""
            elif is_full and opening_line.startswith(fence):
                yield "\n".join([*fragment, fence]), needs_gap
                fragment = [opening_line]
                needs_gap = False
        elif (
            fragment
            and line[:1].strip()
            and (not fragment[-1].strip() or (is_full and _LIST_ITEM_PATTERN.match(line)))
        ):
            yield "\n".join(fragment), needs_gap
            needs_gap = not fragment[-1].strip()
            fragment = []
            opening_line = line
            fence = _match_fence(line)
        else:
            opening_line = line
            fence = _match_fence(line)
        fragment.append(line)
    yield "\n".join(fragment), needs_gap


def _match_fence(line: str) -> str:
    """The code fence that `line` opens, or ""."""
    return match[1] if (match := _FENCE_PATTERN.match(line)) else ""
