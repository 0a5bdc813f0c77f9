"""Renders a comparison in each format.

tables, labels   the tables of every format, and the names of their rows
prose            the sentences around the tables
text             the terminal and Markdown
csv_export       CSV
page, charts     HTML, and its plots
"""

from collections.abc import Callable, Sequence
from dataclasses import replace
from importlib.util import find_spec

from localspec.compare.report import csv_export, text
from localspec.compare.results import AnswerSample, Comparison
from localspec.errors import LocalspecError
from localspec.evaluation.redaction import PathRedactor
from localspec.evaluation.serialization import dump_json


def can_plot() -> bool:
    return find_spec("plotly") is not None


def require_plot() -> None:
    if not can_plot():
        raise LocalspecError("HTML needs the extra `plot`; pip install '.[plot]' in the checkout")


def render_comparison(
    format: str, comparison: Comparison, samples: Callable[[], Sequence[AnswerSample]]
) -> str:
    """Only JSON, which is the stored form, and the commands for a terminal keep absolute paths."""
    if format == "json":
        return dump_json(comparison)
    redactor = PathRedactor(comparison)
    redacted = redactor.redact_paths(comparison)
    match format:
        case "table" | "tables":
            runnable = replace(redacted, recommendation=comparison.recommendation)
            return text.render_terminal(runnable, details=format == "tables")
        case "markdown":
            return text.render_markdown(redacted)
        case "csv":
            return csv_export.render_rows(redacted)
    # Prompts and answers are the user's text, and stay unchanged.
    labelled = [
        replace(
            sample,
            quant=redactor.redact_paths(sample.quant),
            draft=redactor.redact_paths(sample.draft),
        )
        for sample in samples()
    ]
    if format == "samples":
        return csv_export.render_samples(labelled)
    from localspec.compare.report.page import render_html

    return render_html(redacted, labelled)
