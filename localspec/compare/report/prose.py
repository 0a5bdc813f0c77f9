"""The sentences around the tables."""

from collections.abc import Sequence

from localspec.compare.ranking import QualityRanking
from localspec.compare.recommendation import get_effective_tps
from localspec.compare.report.labels import RowLabels
from localspec.compare.results import Comparison, ComparisonRow
from localspec.evaluation.tables import format_estimate, format_percent
from localspec.system.hardware import format_gib

PARETO_LEGEND = "* is on the Pareto front: no other row costs less and loses less."
FORMULA_LEGEND = "Formula is the speed-up that Leviathan's predicts, taking extra rows to be free."
DELTA_P_LEGEND = "Δp is the change in the probability of the text's next token."
MEMORY_LEGEND = (
    "Used is what these prompts took of RAM, and Full is the weights with full KV caches."
)
ACCEPTANCE_LEGEND = (
    "Tokens per pass, and how often a guess was kept: by drafter, and by depth in the draft."
)
LEGENDS = {PARETO_LEGEND, FORMULA_LEGEND, MEMORY_LEGEND, ACCEPTANCE_LEGEND}
"""Notes that are printed only under the first table that has them."""


def format_title(comparison: Comparison) -> str:
    return f"A comparison of {comparison.settings.model}"


def build_introduction(comparison: Comparison) -> list[str]:
    machine = comparison.machine
    labels = RowLabels(comparison)
    hosts = dict.fromkeys(machine.hosts.values()) or [
        f"{machine.devices}; threads: {machine.threads}"
    ]
    lines = [f"{comparison.date}, on {' and '.join(hosts)}. ± is half of a 95% interval."]
    if any(row.quality or row.answers for row in comparison.rows):
        lines.append(f"The reference is {comparison.reference.file.name}.")
    drafts = []
    for draft in comparison.drafts:
        quants = ", ".join(dict.fromkeys(r.quant for r in comparison.rows if r.draft == draft))
        letter = labels.draft_letters.get(draft)
        drafts.append(f"{letter} is {draft}" if letter else f"{draft} for {quants}")
    if drafts:
        lines.append(f"Drafts: {'; '.join(drafts)}.")
    lines += [f"Note: {notice}." for notice in comparison.notices]
    if not comparison.complete:
        lines.append("Unfinished: run the same command to go on.")
    return lines


def build_quality_notes(comparison: Comparison) -> list[str]:
    quants = {row.quant: row.quality for row in comparison.rows if row.quality}
    chunks = max((quality.chunks for quality in quants.values()), default=0)
    text = comparison.settings.text or "the built-in text"
    reference_perplexity = comparison.reference.perplexity
    perplexity = format_estimate(reference_perplexity, 2, interval=False)
    lines = [f"Chunks of {text}: {chunks}. The reference's perplexity is {perplexity}."]
    order = list(quants)
    ties = [f"{a} and {b}" for a in order for b in quants[a].ties if b in order[order.index(a) :]]
    if ties:
        lines.append(f"Tied in KLD: {'; '.join(ties)}.")
    return lines


def build_answer_notes(comparison: Comparison, rows: Sequence[ComparisonRow]) -> list[str]:
    count = max((row.answers.prompts for row in rows if row.answers), default=0)
    truncated_count = sum(row.answers.cut_off for row in rows if row.answers)
    return [
        f"Prompts: {count}. Answers cut off by -n, in all rows: {truncated_count}. "
        "Parts at is the first token that differs from exact's. Loss is the "
        "reference's, in nats per token. Flips are the reference's right answers that turned "
        "wrong (-), and its wrong ones that turned right (+)."
    ]


def build_speed_notes(rows: Sequence[ComparisonRow], labels: RowLabels) -> list[str]:
    lines = [FORMULA_LEGEND]
    if any(row.pareto for row in rows):
        lines.append(PARETO_LEGEND)
    checked = [
        (row, row.speed) for row in rows if row.speed and row.speed.matches_plain is not None
    ]
    if checked and all(speed.matches_plain for _, speed in checked):
        return [*lines, "Every exact answer had the same tokens as plain decoding."]
    for row, speed in checked:
        locations = [
            f"prompt {mismatch.prompt} at token {mismatch.position} "
            f"(logit gap {mismatch.logit_gap:.3f})"
            for mismatch in speed.mismatches
        ]
        listed = ", ".join(locations[:3])
        if len(locations) > 3:
            listed += f", and {len(locations) - 3} more"
        verdict = f"left plain decoding in {listed}" if locations else "matched plain decoding"
        lines.append(f"{labels.format_name(row)} {verdict}.")
    return lines


def build_temperature_notes(comparison: Comparison) -> list[str]:
    if not comparison.temperature:
        return []
    settings = comparison.settings
    first = comparison.temperature[0]
    return [
        f"{first.quant} under exact, with draft {first.draft}. "
        f"Cut is top-k {settings.top_k}, top-p {settings.top_p:g} and min-p {settings.min_p:g}; "
        "whole is none of them. 1 - D_LK is the best chance that one guess of the draft model is "
        "kept."
    ]


def describe_recommendation(comparison: Comparison) -> list[str]:
    if not (recommendation := comparison.recommendation):
        return []
    if recommendation.row is None:
        return [recommendation.reason]
    row = comparison.rows[recommendation.row]
    labels = RowLabels(comparison)
    facts = [f"{format_gib(row.memory)} with a full context"]
    ranking = QualityRanking(comparison)
    if row.quality and (ranking.is_reference(row) or not ranking.has_baseline):
        facts.append(f"perplexity {format_estimate(row.quality.perplexity, 2, interval=False)}")
    elif row.quality:
        facts.append(f"mean KLD {format_estimate(row.quality.kld_mean, 4)}")
        facts.append(
            f"the reference's top token {format_percent(row.quality.same_top, 1)}% of the time"
        )
    plain = row.prefers_plain
    if row.speed:
        facts.insert(0, f"{format_estimate(row.effective_tps, 1)} tokens/s")
    name = (
        f"{row.quant} with no speculation, which gains nothing"
        if plain
        else labels.format_name(row, temp=True)
    )
    listed = f"{', '.join(facts[:-1])} and {facts[-1]}" if len(facts) > 1 else facts[0]
    lines = [f"Run {name}. {recommendation.reason}", f"It gives {listed}."]
    caveat = "The rates are localspec's. On a CPU, llama-server is often faster without -md."
    uses_draft_model = row.speed and row.draft in comparison.drafts and not plain
    return (
        lines
        + _describe_lossy_alternative(comparison, row)
        + ([caveat] if uses_draft_model else [])
    )


def _describe_lossy_alternative(comparison: Comparison, best: ComparisonRow) -> list[str]:
    """Describes the fastest lossy rule for the same quant, if it is significantly faster."""
    faster_rows = [
        row
        for index, row in enumerate(comparison.rows)
        if (row.quant, row.draft, row.temp) == (best.quant, best.draft, best.temp)
        and row.lossy
        and best.speed
        and index not in best.speed.ties
        and (get_effective_tps(row) or 0) > (get_effective_tps(best) or 0)
    ]
    if (
        not faster_rows
        or not (fastest := max(faster_rows, key=lambda row: get_effective_tps(row) or 0)).answers
    ):
        return []
    return [
        f"--accept {fastest.accept} reaches {get_effective_tps(fastest):.1f} tokens/s, but "
        f"{format_percent(fastest.answers.relaxed, 1)}% of its tokens are not the model's "
        "pick. It adds "
        f"{format_estimate(fastest.answers.against_exact.added_loss, 2)} nats a token to the loss."
    ]


def list_commands(comparison: Comparison) -> list[str]:
    recommendation = comparison.recommendation
    return (
        list(filter(None, (recommendation.localspec, recommendation.llama_server)))
        if recommendation
        else []
    )
