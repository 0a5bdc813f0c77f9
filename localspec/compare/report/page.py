"""Renders the self-contained HTML report."""

from collections.abc import Sequence
from itertools import groupby
from pathlib import Path

from jinja2 import Environment, StrictUndefined
from plotly.offline import get_plotlyjs

from localspec.compare.report import prose
from localspec.compare.report.charts import build_charts
from localspec.compare.report.labels import RowLabels
from localspec.compare.report.tables import build_tables
from localspec.compare.results import AnswerSample, Comparison


def render_html(comparison: Comparison, samples: Sequence[AnswerSample]) -> str:
    source = Path(__file__).with_name("page.html").read_text(encoding="utf-8")
    environment = Environment(autoescape=True, undefined=StrictUndefined, trim_blocks=True)
    labels = RowLabels(comparison)
    rows = comparison.rows

    def get_column_name(sample: AnswerSample) -> str:
        if sample.row is None or sample.row >= len(rows):
            return f"{sample.quant} (reference)" + (f" T {sample.temp:g}" if sample.temp else "")
        return labels.format_name(rows[sample.row], temp=True)

    prompts: dict[int, list[tuple[str, AnswerSample]]] = {}
    for sample in samples:
        prompts.setdefault(sample.prompt, []).append((get_column_name(sample), sample))
    names = list(dict.fromkeys(map(get_column_name, samples)))
    return environment.from_string(source).render(
        title=prose.format_title(comparison),
        introduction=prose.build_introduction(comparison),
        recommendation=prose.describe_recommendation(comparison),
        commands=prose.list_commands(comparison),
        charts=[(chart, chart.figure.to_plotly_json()) for chart in build_charts(comparison)],
        tables=build_tables(comparison),
        names=names,
        initial_columns=_select_initial_columns(comparison, labels, names),
        prompts=prompts,
        split_spans=_split_spans,
        plotly=get_plotlyjs(),
    )


def _select_initial_columns(
    comparison: Comparison, labels: RowLabels, names: list[str]
) -> list[str]:
    """The columns selected initially: the first sample, the recommended row and a lossy row."""
    rows = comparison.rows
    recommendation = comparison.recommendation
    best = rows[recommendation.row] if recommendation and recommendation.row is not None else None
    lossy = [row for row in rows if row.lossy and (not best or row.quant == best.quant)]
    preferred = [labels.format_name(row, temp=True) for row in (best, *lossy[-1:]) if row]
    return [name for name in dict.fromkeys(names[:1] + preferred + names) if name in names][:3]


def _split_spans(sample: AnswerSample) -> list[tuple[bool, str]]:
    """The answer as spans of text, each with whether its tokens were relaxed."""
    relaxed = set(sample.relaxed)
    runs = groupby(enumerate(sample.pieces), lambda item: item[0] in relaxed)
    return [(is_relaxed, "".join(piece for _, piece in run)) for is_relaxed, run in runs]
