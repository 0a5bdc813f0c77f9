"""Formats estimates, and renders tables for an 80-column terminal and as Markdown."""

import io
import re
import textwrap
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import rich.console
import rich.table
from rich.cells import cell_len
from rich.console import JustifyMethod
from rich.text import Text

from localspec.evaluation.statistics import Estimate


def format_estimate(
    estimate: Estimate | None, decimals: int, *, scale: float = 1, interval: bool = True
) -> str:
    """The value ± half the width of its interval. A width of zero is omitted."""
    if estimate is None:
        return "-"
    low, high = estimate.ci or (0, 0)
    value = estimate.value * scale
    half_width = (high - low) / 2 * scale
    format_spec = "z.1e" if abs(value) >= 1e5 else f"z.{0 if abs(value) >= 1000 else decimals}f"
    return f"{value:{format_spec}}" + (
        f"±{half_width:{format_spec}}" if half_width and interval else ""
    )


def format_percent(estimate: Estimate | None, decimals: int) -> str:
    return format_estimate(estimate, decimals, scale=100)


type Columns = dict[str, Callable[[Any], str]]


TOOL_COLUMNS: Columns = {
    "Calls": lambda metrics: str(metrics.finish_tool_calls),
    "Stops": lambda metrics: str(metrics.finish_stop),
    "Others": lambda metrics: str(metrics.finish_others),
    "Failed": lambda metrics: str(metrics.failure_count),
    "Invalid": lambda metrics: str(metrics.schema_validation_error_count),
    "Valid %": lambda metrics: format_percent(metrics.schema_accuracy, 0),
    "F1 %": lambda metrics: format_percent(metrics.tool_call_f1, 0),
}


@dataclass(frozen=True)
class ReportTable:
    title: str
    header: list[str]
    rows: list[list[str]]
    label_count: int
    """The number of leading columns that identify the row."""
    notes: Sequence[str] = ()
    is_detail: bool = False
    """Whether `--format table` omits it."""


TERMINAL_WIDTH = 80


MAX_LABEL_WIDTH = 22


def render_terminal_table(table: ReportTable) -> str:
    return (
        wrap_paragraphs(table.title)
        + (_render_grid(table) if table.rows else "")
        + wrap_paragraphs(*table.notes)
    )


def render_markdown_page(
    title: str, lines: list[str], commands: list[str], tables: list[ReportTable]
) -> str:
    blocks = [f"# {_escape_markdown(title)}", *map(_escape_markdown, lines)]
    # Unlike a code fence, an indented block cannot be closed by its content.
    blocks += [textwrap.indent(command, "    ") for command in commands]
    for table in tables:
        alignment_row = ["---"] * table.label_count + ["---:"] * (
            len(table.header) - table.label_count
        )
        header, *rows = (
            [_escape_markdown(c.strip()) for c in row] for row in (table.header, *table.rows)
        )
        grid = "\n".join(f"| {' | '.join(cells)} |" for cells in (header, alignment_row, *rows))
        blocks += [f"## {_escape_markdown(table.title)}", grid, *map(_escape_markdown, table.notes)]
    return "\n\n".join(blocks) + "\n"


def wrap_paragraphs(*paragraphs: str) -> str:
    lines = (textwrap.wrap(text, TERMINAL_WIDTH, break_on_hyphens=False) for text in paragraphs)
    return "".join(f"{line}\n" for paragraph in lines for line in paragraph)


def _render_grid(table: ReportTable) -> str:
    """Labels wrap, and numbers never do: columns that exceed the width start a new block."""
    columns = list(zip(table.header, *table.rows, strict=True))
    widths = [max(map(cell_len, column)) for column in columns]
    widths[: table.label_count] = [
        min(width, MAX_LABEL_WIDTH) for width in widths[: table.label_count]
    ]
    gap = 2 if sum(widths) + 2 * (len(widths) - 1) <= TERMINAL_WIDTH else 1
    blocks: list[list[int]] = []
    for index in range(table.label_count, len(widths)):
        if not blocks or sum(widths[n] + gap for n in blocks[-1]) + widths[index] > TERMINAL_WIDTH:
            blocks.append(list(range(table.label_count)))
        blocks[-1].append(index)
    console = rich.console.Console(
        file=(buffer := io.StringIO()), width=TERMINAL_WIDTH, color_system=None
    )
    for block in blocks:
        grid = rich.table.Table.grid(padding=(0, gap, 0, 0))
        for n in block:
            justify: JustifyMethod = "left" if n < table.label_count else "right"
            grid.add_column(justify=justify, width=widths[n], overflow="fold")
        for row in (table.header, *table.rows):
            grid.add_row(*(Text(row[n]) for n in block))
        console.print(grid)
    return "".join(f"{line.rstrip()}\n" for line in buffer.getvalue().splitlines())


def _escape_markdown(text: str) -> str:
    """An underscore inside a word, as in Q4_K_M, needs no escape."""
    return re.sub(r"[\\`*\[\]<>|&~$]|\b_|_\b", r"\\\g<0>", " ".join(text.split()))
