"""Renders a comparison for a terminal and as Markdown."""

import re
import sys

from localspec.compare.report import prose
from localspec.compare.report.tables import build_tables
from localspec.compare.results import Comparison
from localspec.evaluation.tables import (
    TERMINAL_WIDTH,
    render_markdown_page,
    render_terminal_table,
    wrap_paragraphs,
)


def render_terminal(comparison: Comparison, *, details: bool) -> str:
    blocks = [
        wrap_paragraphs(prose.format_title(comparison), *prose.build_introduction(comparison))
    ]
    for table in build_tables(comparison):
        if details or not table.is_detail:
            blocks.append(render_terminal_table(table))
    blocks.append(wrap_paragraphs(*prose.describe_recommendation(comparison)))
    blocks += map(_wrap_command, prose.list_commands(comparison))
    return "\n".join(blocks)


def render_markdown(comparison: Comparison) -> str:
    lines = prose.build_introduction(comparison) + prose.describe_recommendation(comparison)
    return render_markdown_page(
        prose.format_title(comparison),
        lines,
        prose.list_commands(comparison),
        build_tables(comparison),
    )


def _wrap_command(command: str) -> str:
    """Wrap `command` with line continuations. A path is never split."""
    if sys.platform == "win32":  # cmd.exe and PowerShell use different continuations
        return f"  {command}\n"
    lines = [" "]
    for option in re.findall(r"""(?=\S)(?:'[^']*'|"[^"]*"|\S| (?!-))+""", command):
        if lines[-1].strip() and len(lines[-1]) + len(option) + 3 > TERMINAL_WIDTH:
            lines.append("   ")
        lines[-1] += f" {option}"
    return " \\\n".join(lines) + "\n"
