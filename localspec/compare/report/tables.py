"""Builds the tables that the terminal, Markdown and HTML reports share."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import Any

from localspec.compare.report import prose
from localspec.compare.report.labels import RowLabels
from localspec.compare.results import (
    AcceptanceRate,
    AnswerDifference,
    Comparison,
    ComparisonRow,
    PositionBucket,
    SpeedMetrics,
)
from localspec.evaluation.tables import (
    TOOL_COLUMNS,
    Columns,
    ReportTable,
    format_estimate,
    format_percent,
)


def build_tables(comparison: Comparison) -> list[ReportTable]:
    labels = RowLabels(comparison)
    all_tables = list(_build_quality_tables(comparison))
    for temp in dict.fromkeys(row.temp for row in comparison.rows):
        rows = [row for row in comparison.rows if row.temp == temp]
        sampling_label = f"at temperature {temp:g}" if temp else "greedy"
        all_tables += _build_answer_tables(
            comparison, [row for row in rows if row.answers], labels, sampling_label
        )
        all_tables += _build_speed_tables(
            [row for row in rows if row.speed], labels, sampling_label
        )
    all_tables = [
        table
        for table in (
            *all_tables,
            _build_temperature_table(comparison),
            _build_tool_table(comparison),
        )
        if table.rows
    ]
    for index, table in enumerate(all_tables):
        printed_legends = prose.LEGENDS & {
            note for earlier in all_tables[:index] for note in earlier.notes
        }
        all_tables[index] = replace(
            table, notes=[note for note in table.notes if note not in printed_legends]
        )
    return all_tables


def _build_quality_tables(comparison: Comparison) -> Iterator[ReportTable]:
    quants = {row.quant: row for row in comparison.rows if row.quality}.values()
    pareto_quants = {row.quant for row in comparison.rows if row.pareto and not row.speed}

    def build_table(
        title: str, columns: Columns, notes: Sequence[str], *, is_detail: bool
    ) -> ReportTable:
        rows = [
            [
                f"{row.quant} *" if row.quant in pareto_quants else row.quant,
                *(format_cell(row) for format_cell in columns.values()),
            ]
            for row in quants
        ]
        return ReportTable(title, ["Quant", *columns], rows, 1, notes, is_detail)

    main_columns: Columns = {
        "GiB": lambda row: f"{row.bytes / 2**30:.2f}",
        "Perplexity": lambda row: format_estimate(row.quality.perplexity, 2, interval=False),
        "Ratio": lambda row: format_estimate(row.quality.perplexity_ratio, 3),
        "Mean KLD": lambda row: format_estimate(row.quality.kld_mean, 4),
        "Same top %": lambda row: format_percent(row.quality.same_top, 1),
        "Kernels": lambda row: row.kernels,
    }
    tail_columns: Columns = {
        "Median KLD": lambda row: format_estimate(row.quality.kld_median, 4),
        "99% KLD": lambda row: format_estimate(row.quality.kld_p99, 3),
        "99.9% KLD": lambda row: format_estimate(row.quality.kld_p999, 2),
        "Mean Δp %": lambda row: format_percent(row.quality.delta_p_mean, 2),
        "RMS Δp %": lambda row: format_percent(row.quality.delta_p_rms, 2),
    }
    notes = prose.build_quality_notes(comparison) + ([prose.PARETO_LEGEND] if pareto_quants else [])
    yield build_table(
        f"Quality against {comparison.reference.quant}", main_columns, notes, is_detail=False
    )
    yield build_table(
        "The spread of the divergence", tail_columns, [prose.DELTA_P_LEGEND], is_detail=True
    )


def _build_row_table(
    title: str,
    rows: Sequence[ComparisonRow],
    labels: RowLabels,
    section: str,
    columns: Columns,
    notes: Sequence[str] = (),
    *,
    is_detail: bool = False,
) -> ReportTable:
    cells = [
        [
            *labels.format_cells(row),
            *(format_cell(getattr(row, section, row)) for format_cell in columns.values()),
        ]
        for row in rows
    ]
    return ReportTable(
        title, [*labels.header, *columns], cells, len(labels.header), notes, is_detail
    )


def _build_answer_tables(
    comparison: Comparison, rows: list[ComparisonRow], labels: RowLabels, sampling_label: str
) -> list[ReportTable]:
    main_columns: Columns = {
        "Relaxed %": lambda answers: format_percent(answers.relaxed, 1),
        "Parts at": lambda answers: _format_first_divergence(answers.against_exact),
        "Loss": lambda answers: format_estimate(answers.loss, 2),
        "Repeats %": lambda answers: format_percent(answers.repetition, 0),
        "Right": lambda a: (
            f"{round(a.accuracy.value * a.checked)}/{a.checked}" if a.accuracy else "-"
        ),
        "Flips": lambda answers: (
            _format_flips(answers.against_reference) if answers.checked else "-"
        ),
    }
    difference_columns: Columns = {
        "Same %": lambda difference: format_percent(difference.same, 0),
        "Parts at": _format_first_divergence,
        "Added loss": lambda difference: format_estimate(difference.added_loss, 3),
        "Flips": _format_flips,
    }

    def build_difference_table(
        title: str, key: str, selected_rows: list[ComparisonRow]
    ) -> ReportTable:
        columns: Columns = {
            name: lambda answers, format_cell=format_cell: format_cell(getattr(answers, key))  # type: ignore[misc]
            for name, format_cell in difference_columns.items()
        }
        return _build_row_table(
            f"{title}, {sampling_label}", selected_rows, labels, "answers", columns, is_detail=True
        )

    longest = max((row.answers.along for row in rows if row.answers), key=len, default=[])
    rules = [row for row in rows if row.accept != "exact"]

    def build_position_table(
        title: str, format_cell: Callable[[PositionBucket], str]
    ) -> ReportTable:
        columns = {
            f"{s.first}-{s.last}": _create_item_formatter(n, "along", format_cell)
            for n, s in enumerate(longest)
        }
        return _build_row_table(
            f"{title}, {sampling_label}", rows, labels, "answers", columns, is_detail=True
        )

    return [
        _build_row_table(
            f"Answers, {sampling_label}",
            rows,
            labels,
            "answers",
            main_columns,
            prose.build_answer_notes(comparison, rows),
        ),
        build_difference_table("Answers against the reference's", "against_reference", rows),
        build_difference_table(
            "Answers against the same quant's exact ones", "against_exact", rules
        ),
        build_position_table(
            "The reference's loss by position", lambda bucket: format_estimate(bucket.loss, 2)
        ),
        build_position_table(
            "% of answers that have left the reference's", lambda s: format_percent(s.diverged, 0)
        ),
    ]


def _build_speed_tables(
    rows: list[ComparisonRow], labels: RowLabels, sampling_label: str
) -> list[ReportTable]:
    main_columns: Columns = {
        "Plain": lambda row: _format_tps(row, plain=True),
        "Tokens/s": lambda row: _format_tps(row, plain=False),
        "Speed-up": lambda row: _format_speedup(row.speed),
        "Formula": lambda row: format_estimate(row.speed.predicted_speedup, 2, interval=False),
        "Kept %": lambda row: format_percent(row.speed.acceptance, 0),
        "Kernels": lambda row: row.kernels,
    }
    load_columns: Columns = {
        "Load s": lambda row: format_estimate(row.speed.load_seconds, 1),
        "Used GiB": lambda row: f"{row.speed.resident_bytes / 2**30:.2f}",
        "Full GiB": lambda row: f"{row.memory / 2**30:.2f}",
        "Prompt/s": lambda row: format_estimate(row.speed.plain_prompt_tps, 0),
        "With draft": lambda row: format_estimate(row.speed.prompt_tps, 0),
    }
    drafters = dict.fromkeys(name for row in rows if row.speed for name in row.speed.by_drafter)
    depth = max((len(row.speed.by_position) for row in rows if row.speed), default=0)
    acceptance_columns: Columns = {
        "Per pass": lambda speed: format_estimate(speed.tokens_per_pass, 2),
        **{f"{name} %": _create_drafter_formatter(name) for name in drafters},
        **{
            f"At {n + 1} %": _create_item_formatter(n, "by_position", _format_acceptance)
            for n in range(min(depth, 4))
        },
    }
    setups = {(row.quant, row.draft): row for row in reversed(rows)}
    load_rows = [row for row in rows if setups[row.quant, row.draft] is row]
    return [
        _build_row_table(
            f"Speed, {sampling_label}",
            rows,
            labels,
            "",
            main_columns,
            prose.build_speed_notes(rows, labels),
        ),
        _build_row_table(
            f"Loading and memory, {sampling_label}",
            load_rows,
            labels,
            "",
            load_columns,
            [prose.MEMORY_LEGEND],
            is_detail=True,
        ),
        _build_row_table(
            f"Guesses kept, {sampling_label}",
            rows,
            labels,
            "speed",
            acceptance_columns,
            [prose.ACCEPTANCE_LEGEND],
            is_detail=True,
        ),
    ]


def _build_temperature_table(comparison: Comparison) -> ReportTable:
    """Truncation does not affect temperature 0, so its point appears in both column groups."""
    points = {(point.temp, point.truncated): point for point in comparison.temperature}
    truncations = sorted({truncated for temp, truncated in points if temp}, reverse=True)
    header = ["T"]
    rows = {temp: [f"{temp:g}"] for temp, _ in sorted(points)}
    for is_truncated in truncations:
        header += [f"{'Cut' if is_truncated else 'Whole'}: kept %", "D_LK", "Tokens/s"]
        for temp, cells in rows.items():
            point = points.get((temp, is_truncated)) or points[temp, not is_truncated]
            cells += [
                format_percent(point.acceptance, 0),
                format_estimate(point.d_lk, 2),
                format_estimate(point.tps, 1),
            ]
    return ReportTable(
        "Temperature", header, list(rows.values()), 1, prose.build_temperature_notes(comparison)
    )


def _create_item_formatter(
    index: int, key: str, format_cell: Callable[[Any], str]
) -> Callable[[Any], str]:
    return lambda section: next(map(format_cell, getattr(section, key)[index:]), "-")


def _create_drafter_formatter(name: str) -> Callable[[SpeedMetrics], str]:
    return lambda speed: _format_acceptance(speed.by_drafter.get(name))


def _format_acceptance(acceptance: AcceptanceRate | None) -> str:
    return format_percent(acceptance.acceptance if acceptance else None, 0)


def _format_first_divergence(difference: AnswerDifference) -> str:
    return format_estimate(difference.first_divergence, 0)


def _format_flips(difference: AnswerDifference) -> str:
    return f"-{difference.to_wrong} +{difference.to_right}"


def _format_tps(row: Any, *, plain: bool) -> str:
    """An asterisk marks the rate that is on the Pareto front."""
    text = format_estimate(row.speed.plain_tps if plain else row.speed.tps, 1)
    return f"* {text}" if row.pareto and row.prefers_plain == plain else text


def _format_speedup(speed: SpeedMetrics) -> str:
    if speed.speedup and speed.speedup.ci and not speed.speedup.excludes_value(1):
        return f"{speed.speedup.value:.2f} tie"
    return format_estimate(speed.speedup, 2)


def _build_tool_table(comparison: Comparison) -> ReportTable:
    rows = [
        [
            *(
                row.quant,
                "(again)" if row.floor else row.accept,
                "yes" if row.constrained else "no",
            ),
            *(format_cell(row.calls) for format_cell in TOOL_COLUMNS.values()),
        ]
        for row in comparison.tools
    ]
    note = (
        "Held is whether calls were constrained to their schemas. F1 is of calling when the "
        "reference does, and its own run again is the noise floor."
    )
    return ReportTable("Tool calls", ["Quant", "Rule", "Held", *TOOL_COLUMNS], rows, 3, [note])
