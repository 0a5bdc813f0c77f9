"""Marks the Pareto front, and recommends the best row within the user's limits."""

import math
import shlex
import sys
from dataclasses import dataclass, replace
from functools import partial

from localspec.compare.ranking import QualityRanking, select_lowest_perplexity
from localspec.compare.results import Comparison, ComparisonRow, Recommendation
from localspec.config.sampling import Sampling
from localspec.system.hardware import format_gib

DEFAULT_MAX_KLD = 0.05

MIN_TIE_RATE_RATIO = 0.9
"""A speed tie also requires this fraction of the top rate, because with few prompts all rows
tie."""


@dataclass(frozen=True)
class RecommendationLimits:
    max_kld: float | None = None
    max_memory: int | None = None


def get_effective_tps(row: ComparisonRow) -> float | None:
    return row.effective_tps.value if row.effective_tps else None


def add_recommendation(comparison: Comparison, limits: RecommendationLimits) -> Comparison:
    ranking = QualityRanking(comparison)
    recommendation = _build_recommendation(comparison, ranking, limits)
    rows = [
        replace(r, pareto=_is_pareto_optimal(r, comparison.rows, ranking)) for r in comparison.rows
    ]
    return replace(comparison, rows=rows, recommendation=recommendation)


def _is_pareto_optimal(
    row: ComparisonRow, rows: list[ComparisonRow], ranking: QualityRanking
) -> bool:
    """Speed against quality loss, at one temperature. Size replaces an unmeasured objective."""
    has_speed = any(get_effective_tps(candidate) for candidate in rows)
    has_quality = any(candidate.quality for candidate in rows)

    def get_costs(candidate: ComparisonRow) -> tuple[float, float] | None:
        speed_cost = (
            (-(get_effective_tps(candidate) or 0) or None) if has_speed else candidate.bytes
        )
        if has_quality:
            quality_cost = ranking.get_quality_loss(candidate)
        else:
            quality_cost = None if candidate.lossy else candidate.memory
        return None if speed_cost is None or quality_cost is None else (speed_cost, quality_cost)

    if not (row_costs := get_costs(row)) or not (has_speed or has_quality):
        return False
    all_costs = filter(
        None, (get_costs(candidate) for candidate in rows if candidate.temp == row.temp)
    )
    return not any(
        other != row_costs and other[0] <= row_costs[0] and other[1] <= row_costs[1]
        for other in all_costs
    )


def _build_recommendation(
    comparison: Comparison, ranking: QualityRanking, limits: RecommendationLimits
) -> Recommendation:
    """Selects a lossy rule only if the grid has no other, because KLD does not reflect its effect
    on the answers."""
    first_temp_rows = [row for row in comparison.rows if row.temp == comparison.rows[0].temp]
    candidates = [row for row in first_temp_rows if not row.lossy] or first_temp_rows
    has_quality = any(row.quality for row in candidates)
    max_kld = DEFAULT_MAX_KLD if limits.max_kld is None and has_quality else limits.max_kld
    create_recommendation = partial(Recommendation, max_kld, limits.max_memory)
    bounds = []
    if not has_quality and (max_kld is not None or not any(map(get_effective_tps, candidates))):
        return create_recommendation(None, "There is no advice, as KLD was not measured.")
    max_memory = math.inf if limits.max_memory is None else limits.max_memory
    rows = fitting_rows = [row for row in candidates if row.memory <= max_memory]
    if max_kld is not None and ranking.has_baseline:
        rows = [
            row for row in fitting_rows if row.quality and row.quality.kld_mean.value <= max_kld
        ]
        bounds.append(f"a mean KLD of at most {max_kld:g}")
    elif len(comparison.quants) > 1 and has_quality:
        rows = select_lowest_perplexity(fitting_rows)
        bounds.append("the lowest perplexity (within its interval)")
    if limits.max_memory is not None:
        bounds.append(f"at most {format_gib(limits.max_memory)} of memory")
    limits_clause = f" with {' and '.join(bounds)}" if bounds else ""
    if not rows:
        closest = _describe_closest(candidates, fitting_rows, ranking)
        return create_recommendation(
            None, f"There is no row{limits_clause}. {closest} Add quants, or raise a limit."
        )
    best, reason = _select_best(comparison, rows, ranking, limits_clause)
    if not has_quality:
        reason += " Quality was not measured."
    elif not ranking.has_baseline:
        reason += (
            f" No limit on KLD applies: the reference, {comparison.reference.quant}, is itself a "
            "candidate, and is not known to be more precise."
        )
    elif ranking.is_reference(best):
        reason += " It is the reference and the most precise file, so its KLD is not measured."
    if best.lossy:
        reason += f" {best.accept} is lossy, but the grid has no exact."
    commands = (
        _build_localspec_command(comparison, best),
        _build_llama_server_command(comparison, best),
    )
    return create_recommendation(comparison.rows.index(best), reason, *commands)


def _describe_closest(
    candidates: list[ComparisonRow], fitting_rows: list[ComparisonRow], ranking: QualityRanking
) -> str:
    """Names the best row when none is within the limits. `fitting_rows` meet `max_memory`."""
    if not (scored := [(row, row.quality) for row in fitting_rows if row.quality]):
        smallest = min(
            fitting_rows or candidates, key=lambda r: (r.memory, ranking.get_quality_loss(r) or 0)
        )
        return f"The smallest is {smallest.quant}, which needs {format_gib(smallest.memory)}."
    best, quality = min(scored, key=lambda pair: pair[1].kld_mean.value)
    scope = " that fits in memory" if len(fitting_rows) < len(candidates) else ""
    ties = f", tied with {' and '.join(quality.ties)}" if quality.ties else ""
    kld = quality.kld_mean.value
    return f"The best{scope} is {best.quant}, with a mean KLD of {kld:.4f}{ties}."


def _select_best(
    comparison: Comparison, rows: list[ComparisonRow], ranking: QualityRanking, limits_clause: str
) -> tuple[ComparisonRow, str]:
    fastest = max(rows, key=lambda row: get_effective_tps(row) or 0)
    if not fastest.speed or not (top_rate := get_effective_tps(fastest)):
        smallest = min(rows, key=lambda row: (row.memory, ranking.get_quality_loss(row) or 0))
        return smallest, f"It is the smallest row{limits_clause}. Speed was not measured."
    ties = (comparison.rows[index] for index in fastest.speed.ties)
    tied_rows = [
        row
        for row in ties
        if row in rows and (get_effective_tps(row) or 0) >= MIN_TIE_RATE_RATIO * top_rate
    ]
    best = min(
        [fastest, *tied_rows], key=lambda row: (ranking.get_quality_loss(row) or 0, -row.bytes)
    )
    if best is fastest:
        return best, f"It is the fastest row{limits_clause}."
    return best, f"It ties for speed with the fastest row{limits_clause}, and is more precise."


def _build_localspec_command(comparison: Comparison, row: ComparisonRow) -> str:
    settings = comparison.settings
    arguments = ["localspec", "run", "-m", comparison.quants[row.quant].name]
    if row.prefers_plain:
        arguments.append("--plain")
    else:
        arguments += ["-md", row.draft, "--accept", row.accept]
    arguments += _build_common_options(comparison, row)
    if settings.raw:
        arguments.append("--raw")
    if settings.kernels != "auto":
        arguments += ["--kernels", settings.kernels]
    return _join_command([*arguments, "Your prompt"])


def _build_llama_server_command(comparison: Comparison, row: ComparisonRow) -> str:
    """llama-server has no lossy rules, and without -c allocates the whole trained context."""
    arguments = ["llama-server", "-m", comparison.quants[row.quant].path]
    if row.draft in comparison.drafts and not row.prefers_plain:
        arguments += ["-md", comparison.drafts[row.draft].path, "--spec-type", "draft-simple"]
    context = [] if comparison.settings.context else ["-c", str(row.context)]
    return _join_command(arguments + context + _build_common_options(comparison, row))


def _join_command(arguments: list[str]) -> str:
    """cmd.exe supports only double quotes, which a Windows file name cannot contain."""
    if sys.platform == "win32":
        return " ".join(
            argument if shlex.quote(argument) == argument else f'"{argument}"'
            for argument in arguments
        )
    return shlex.join(arguments)


def _build_common_options(comparison: Comparison, row: ComparisonRow) -> list[str]:
    """The options common to both commands. Sampling is always explicit, because both programs take
    an omitted value from the file's `general.sampling.*` metadata."""
    settings = comparison.settings
    layers = (
        "all" if count == -1 else count
        for count in (settings.gpu_layers, settings.draft_gpu_layers)
    )
    options = {
        "-c": settings.context,
        "-t": settings.threads,
        "--reasoning": None if settings.reasoning == "auto" else settings.reasoning,
        **dict(zip(("-ngl", "-ngld"), layers, strict=True)),
    }
    truncation = (
        {"--top-k": settings.top_k, "--top-p": settings.top_p, "--min-p": settings.min_p}
        if row.temp
        else {}
    )
    penalty = f"{Sampling.repeat_penalty:g}"
    option_values = {
        **options,
        "--temp": f"{row.temp:g}",
        **truncation,
        "--repeat-penalty": penalty,
    }
    return [
        argument
        for option, value in option_values.items()
        if value is not None
        for argument in (option, str(value))
    ]
