"""Renders a verification for a terminal, as Markdown or as JSON."""

from collections.abc import Iterator

from localspec.errors import UsageError
from localspec.evaluation.redaction import PathRedactor
from localspec.evaluation.serialization import dump_json
from localspec.evaluation.tables import (
    TOOL_COLUMNS,
    ReportTable,
    format_estimate,
    format_percent,
    render_markdown_page,
    render_terminal_table,
    wrap_paragraphs,
)
from localspec.verify.results import (
    AcceptanceCheck,
    QuantCheck,
    TemperatureCheck,
    ToolsCheck,
    Verification,
)

FORMATS = "table", "tables", "json", "markdown"


def require_format(format: str) -> None:
    if format not in FORMATS:
        raise UsageError(f"a verification has no {format} format; choose table, json or markdown")


def render_verification(format: str, verification: Verification) -> str:
    require_format(format)
    if format == "json":
        return dump_json(verification)
    verification = PathRedactor(verification).redact_paths(verification)
    first = verification.requests[0]
    title = f"A verification of {first.model} at {first.url}"
    tables = list(_build_tables(verification))
    if format == "markdown":
        return render_markdown_page(title, list(_build_introduction(verification)), [], tables)
    return "\n".join(
        [
            wrap_paragraphs(title, *_build_introduction(verification)),
            *map(render_terminal_table, tables),
        ]
    )


def _build_introduction(verification: Verification) -> Iterator[str]:
    against = f", against {verification.model}" if verification.model else ""
    yield f"{verification.date}{against}. ± is half of a 95% interval."
    for requests in verification.requests:
        counts = {"answered": requests.answered, "saved from before": requests.reused}
        counts |= {"failed": requests.failed, "not sent, as it kept failing": requests.unsent}
        listed = ", ".join(f"{count} {label}" for label, count in counts.items() if count)
        yield f"Requests to {requests.url}: {listed or 'none answered'}."
        yield from (f"Failed {count} times: {cause}" for cause, count in requests.causes.items())
    if not verification.complete:
        yield "Failed requests are in none of the figures."


def _build_tables(verification: Verification) -> Iterator[ReportTable]:
    if verification.quant:
        yield _build_quant_table(verification.quant)
    if verification.acceptance:
        yield _build_acceptance_table(verification.acceptance)
    if verification.temperature:
        yield _build_temperature_table(verification.temperature)
    if verification.tools:
        yield _build_tool_table(verification.tools)


def _build_quant_table(check: QuantCheck) -> ReportTable:
    header = ["Quant", "Error", "Its noise", "Allowed", "Same pick %", "Ruled out"]
    rows = [
        [
            *(fit.quant, format_estimate(fit.error, 3), f"{fit.noise:.3f}", f"{fit.allowed:.3f}"),
            *(f"{100 * fit.same_pick:.1f}", "no" if fit.quant in check.consistent_with else "yes"),
        ]
        for fit in check.fits
    ]
    source = "with logprobs" if check.evidence == "logprobs" else "with few or no logprobs"
    legend = f"From {check.tokens} tokens, {source}. Errors are in the gap between two logits."
    return ReportTable(
        f"Quant: {check.verdict}. {check.reason}", header, rows, 1, [legend] if rows else []
    )


def _build_acceptance_table(check: AcceptanceCheck) -> ReportTable:
    header = ["Tokens", "Out of place", "By its own logprobs", "Share %"]
    row = [
        *map(str, (check.tokens, check.out_of_place, check.admitted)),
        format_percent(check.share, 1),
    ]
    legend = (
        f"A token is out of place if the closest quant puts it {check.bar:.2f} logits behind, or "
        "if that quant and the endpoint's own logprobs both put it behind."
    )
    return ReportTable(f"Acceptance: {check.verdict}. {check.reason}", header, [row], 1, [legend])


def _build_temperature_table(check: TemperatureCheck) -> ReportTable:
    header = ["Temperature", "Tokens/s", "Ranked first %", "Median rank", "Highest rank"]
    rows = [
        [
            *(
                f"{point.temp:g}",
                format_estimate(point.tps, 1),
                format_percent(point.first_ranked, 0),
            ),
            *(f"{rank:g}" if rank else "-" for rank in (point.median_rank, point.highest_rank)),
        ]
        for point in check.sweep
    ]
    notes = [f"The evidence for that is {check.nats:.0f} nats."] if check.nats else []
    if check.top_k_range:
        notes.append("A top-k from {} to {} fits about as well.".format(*check.top_k_range))
    return ReportTable(f"Tail: {check.verdict}. {check.reason}", header, rows, 1, notes)


def _build_tool_table(check: ToolsCheck) -> ReportTable:
    runs = {"Endpoint": check.endpoint, "Reference": check.reference}
    rows = [
        [name, *(format_cell(run) for format_cell in TOOL_COLUMNS.values())]
        for name, run in runs.items()
        if run
    ]
    notes = [f"{fault.capitalize()}: {n}." for fault, n in check.endpoint.schema_errors.items()]
    notes.append(
        f"F1 is of calling when {check.reference_name} does. That one's own, between two runs, is "
        "the noise floor."
        if check.reference
        else "For F1, give a reference: -m or --reference-url."
    )
    return ReportTable(
        f"Tools: {check.verdict}. {check.reason}", ["", *TOOL_COLUMNS], rows, 1, notes
    )
