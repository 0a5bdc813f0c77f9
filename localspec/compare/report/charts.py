"""The plots of the HTML report."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from html import escape
from itertools import cycle
from typing import Any

import plotly.graph_objects as go

from localspec.compare.ranking import QualityRanking
from localspec.compare.recommendation import get_effective_tps
from localspec.compare.report.labels import RowLabels
from localspec.compare.results import Comparison, ComparisonRow
from localspec.evaluation.statistics import Estimate

# The Okabe-Ito palette, which colour-blind readers can distinguish.
COLOURS = ("#0072b2", "#e69f00", "#009e73", "#d55e00", "#cc79a7", "#56b4e9", "#000000", "#8c8c8c")
SYMBOLS = ("circle", "square", "diamond", "triangle-up", "cross", "x", "star")


@dataclass(frozen=True)
class Chart:
    title: str
    note: str
    figure: Any


def build_charts(comparison: Comparison) -> list[Chart]:
    rows = [row for row in comparison.rows if row.temp == comparison.rows[0].temp]
    colours = dict(zip(comparison.quants, cycle(COLOURS), strict=False))
    all_charts = (
        _plot_size(comparison, colours),
        _plot_speed(rows, RowLabels(comparison), QualityRanking(comparison), colours),
        *_plot_temperature(comparison),
        *_plot_positions(comparison, rows, colours),
    )
    return [chart for chart in all_charts if chart.figure.data]


def _plot_size(comparison: Comparison, colours: dict[str, str]) -> Chart:
    figure = _create_figure("File size, GiB", f"Mean KLD from {comparison.reference.quant}")
    for quant, row in {row.quant: row for row in comparison.rows}.items():
        if row.quality and (kld := row.quality.kld_mean).value > 0:
            figure.add_scatter(
                **_build_points([row.bytes / 2**30], [kld]),
                name=escape(quant),
                marker={"color": colours[quant], "size": 10},
                mode="markers",
            )
    figure.update_yaxes(type="log", dtick=1, minor={"showgrid": True})
    return Chart(
        "Size against quality", "Lower and further left is better. The reference is at 0.", figure
    )


def _plot_speed(
    rows: Sequence[ComparisonRow],
    labels: RowLabels,
    ranking: QualityRanking,
    colours: dict[str, str],
) -> Chart:
    figure = _create_figure("Tokens per second", "Damage, nats per token")
    points = [
        (row, tps, quality_loss)
        for row in rows
        if (tps := get_effective_tps(row))
        and (quality_loss := ranking.get_quality_loss(row)) is not None
    ]
    if front := sorted((tps, quality_loss) for row, tps, quality_loss in points if row.pareto):
        x, y = zip(*front, strict=True)
        figure.add_scatter(
            x=x, y=y, mode="lines", name="Pareto front", line={"color": "#bbb", "dash": "dot"}
        )
    symbols = dict(zip(dict.fromkeys(row.accept for row in rows), cycle(SYMBOLS), strict=False))
    for quant, colour in colours.items():
        if quant_points := [point for point in points if point[0].quant == quant]:
            figure.add_scatter(
                x=[tps for _, tps, _ in quant_points],
                y=[quality_loss for _, _, quality_loss in quant_points],
                text=[escape(labels.format_name(row)) for row, _, _ in quant_points],
                error_x=_build_error_bars([row.effective_tps for row, _, _ in quant_points])
                | {"color": "rgba(0,0,0,0.15)"},
                name=escape(quant),
                marker={
                    "color": colour,
                    "size": 9,
                    "symbol": [symbols[r.accept] for r, _, _ in quant_points],
                },
                mode="markers",
            )
    for rule, symbol in symbols.items() if points else ():
        marker = {"color": "#777", "symbol": symbol, "size": 9}
        figure.add_scatter(x=[None], y=[None], name=escape(rule), mode="markers", marker=marker)
    metric = "mean KLD" if ranking.has_baseline else "log perplexity above the lowest"
    note = f"Damage is the quant's {metric} plus the loss that a lossy rule adds to its answers."
    return Chart("Speed against quality", f"Lower and further right is better. {note}", figure)


def _plot_temperature(comparison: Comparison) -> Iterator[Chart]:
    acceptance = _create_figure("Temperature", "Share")
    speed = _create_figure("Temperature", "Tokens per second")
    for truncated, name, colour in ((True, "cut", COLOURS[0]), (False, "whole", COLOURS[3])):
        points = [
            sweep_point
            for sweep_point in comparison.temperature
            if sweep_point.truncated == truncated or not sweep_point.temp
        ]
        if temps := [point.temp for point in points if any(point.temp for point in points)]:
            line = {"color": colour}
            acceptance.add_scatter(
                **_build_points(temps, [sweep_point.acceptance for sweep_point in points]),
                name=f"kept, {name}",
                line=line,
            )
            speed.add_scatter(
                **_build_points(temps, [sweep_point.tps for sweep_point in points]),
                name=name,
                line=line,
            )
            if any(point.d_lk for point in points):
                overlap = [point.d_lk and 1 - point.d_lk.value for point in points]
                acceptance.add_scatter(
                    x=temps, y=overlap, name=f"1 - D_LK, {name}", line=line | {"dash": "dot"}
                )
    acceptance.update_yaxes(range=[0, 1])
    speed.update_yaxes(rangemode="tozero")
    note = "Cut has top-k, top-p and min-p on; whole has none of them."
    yield Chart("Acceptance against temperature", note, acceptance)
    yield Chart("Speed against temperature", note, speed)


def _plot_positions(
    comparison: Comparison, rows: list[ComparisonRow], colours: dict[str, str]
) -> Iterator[Chart]:
    """Divergence by position for each quant, and loss by position for each rule."""
    recommendation = comparison.recommendation
    best = comparison.rows[recommendation.row or 0] if recommendation else rows[0]
    quants = {row.quant: row for row in reversed(rows) if row.accept == best.accept}
    rules = {row.accept: row for row in rows if (row.quant, row.draft) == (best.quant, best.draft)}
    yield Chart(
        f"Answers that have left the reference's, under {best.accept}",
        "An answer has left at its first other token, which may be as good a one.",
        _plot_buckets(dict(reversed(quants.items())), colours, "diverged", "Share of the answers"),
    )
    yield Chart(
        f"Loss along an answer, for {best.quant}",
        "Only the answers that are long enough count at each position.",
        _plot_buckets(
            rules, dict(zip(rules, cycle(COLOURS), strict=False)), "loss", "Nats per token"
        ),
    )


def _plot_buckets(
    lines: dict[str, ComparisonRow], colours: dict[str, str], key: str, axis: str
) -> Any:
    figure = _create_figure("Position in the answer, tokens", axis)
    for name, row in lines.items():
        if row.answers:
            spans = [f"{bucket.first} to {bucket.last}" for bucket in row.answers.along]
            points = _build_points(spans, [getattr(bucket, key) for bucket in row.answers.along])
            figure.add_scatter(**points, name=escape(name), line={"color": colours[name]})
    return figure.update_yaxes(rangemode="tozero")


def _create_figure(x: str, y: str) -> Any:
    return go.Figure(
        layout={
            "template": "plotly_white",
            "height": 380,
            "margin": {"l": 60, "r": 10, "t": 10, "b": 50},
            "showlegend": True,
            "xaxis_title": escape(x, quote=False),
            "yaxis_title": escape(y, quote=False),
        }
    )


def _build_points(x: Sequence[object], y: Sequence[Estimate | None]) -> dict[str, object]:
    return {
        "x": x,
        "y": [estimate and estimate.value for estimate in y],
        "error_y": _build_error_bars(y),
    }


def _build_error_bars(estimates: Sequence[Estimate | None]) -> dict[str, object]:
    spans = [(e.value - e.ci[0], e.ci[1] - e.value) if e and e.ci else (0, 0) for e in estimates]
    below, above = zip(*spans, strict=True)
    return {"array": above, "arrayminus": below, "thickness": 0.7, "width": 2}
