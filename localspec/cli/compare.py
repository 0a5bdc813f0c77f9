"""`localspec compare`: measures quants and acceptance rules, and recommends one."""

import sys
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Argument, Option

from localspec import LocalspecError, Sampling, UsageError
from localspec.cli import options, report, terminal
from localspec.cli.groups import HardwareOptions, expand_option_groups

if TYPE_CHECKING:
    from localspec.compare.grid import Grid
    from localspec.compare.recommendation import RecommendationLimits
    from localspec.compare.results import AnswerSample, Comparison
    from localspec.compare.runner import ExecutionBackend

DEFAULT_MODEL = "smollm2-1.7b"


def _build_count_option(name: str, help: str) -> Any:
    return Option(name, metavar="N", show_default=False, help=help)


@expand_option_groups
def run_comparison(
    name: Annotated[
        str | None, Argument(metavar="[MODEL]", help=f"As for -m.  [default: {DEFAULT_MODEL}]")
    ] = None,
    model: options.ComparedModel = None,
    quants: options.Quants = None,
    reference: Annotated[
        str | None,
        Option(metavar="MODEL", help="A quantization or a model.  [default: the most precise]"),
    ] = None,
    drafts: Annotated[
        options.ListValues,
        options.build_list_option(
            "--drafts", "-md", help="Draft models, none, or auto for the catalog's.", default="auto"
        ),
    ] = None,
    accept: Annotated[
        options.ListValues,
        options.build_list_option("--accept", help="Acceptance rules.", default="exact,top-k:3"),
    ] = None,
    temp: Annotated[
        options.ListValues,
        options.build_list_option(
            "--temp", help="Temperatures. Several make a sweep too.", default="0, and a sweep to 2"
        ),
    ] = None,
    measure: Annotated[
        options.ListValues,
        options.build_list_option(
            "--measure",
            help="quality (or its parts, text and answers), speed or tools.",
            default="quality,speed",
        ),
    ] = None,
    text: Annotated[
        Path | None, Option(metavar="FILE", help="The text to score.  [default: a built-in one]")
    ] = None,
    chunks: Annotated[
        int | None, _build_count_option("--chunks", "Score only this many chunks of it.")
    ] = None,
    prompts: Annotated[
        Path | None,
        Option(metavar="FILE", help="Prompts as text, JSONL or CSV.  [default: a built-in suite]"),
    ] = None,
    requests: options.Requests = None,
    max_prompts: Annotated[
        int | None,
        _build_count_option("--max-prompts", "Use only this many, from all over the file."),
    ] = None,
    max_tokens: options.ComparedMaxTokens = 128,
    repeats: Annotated[int, Option(metavar="N", help="How often each answer is timed.")] = 1,
    max_kld: options.MaxKld = None,
    max_memory: options.MaxMemory = None,
    fail_above_kld: options.FailAboveKld = None,
    out: Annotated[
        Path | None, Option(metavar="DIR", help="Where to save.  [default: in the store]")
    ] = None,
    format: options.Format = None,
    as_json: options.Json = False,
    ray: Annotated[
        str | None, Option(metavar="ADDRESS", help="Run the cells on this Ray cluster.")
    ] = None,
    raw: options.Raw = False,
    reasoning: options.Reasoning = "off",
    seed: options.FixedSeed = 0,
    top_k: options.ComparedTopK = Sampling.top_k,
    top_p: options.ComparedTopP = Sampling.top_p,
    min_p: options.ComparedMinP = Sampling.min_p,
    *,
    machine: HardwareOptions,
) -> None:
    """Measure quality and speed over a grid, and say what to run. The same command resumes."""
    from localspec.compare.grid import Grid
    from localspec.compare.recommendation import RecommendationLimits

    if name is not None and model is not None:
        raise UsageError("the model is given twice: as an argument and with -m")
    model_name = next((value for value in (name, model) if value is not None), DEFAULT_MODEL)
    grid = Grid(
        setup=machine.build_setup(model_name, None),
        quants=options.split_list_values("--quants", quants),
        reference=reference,
        drafts=options.split_list_values("--drafts", drafts) or Grid.drafts,
        rules=options.split_list_values("--accept", [rule.lower() for rule in accept or ()])
        or Grid.rules,
        temps=tuple(
            dict.fromkeys(map(_parse_temperature, options.split_list_values("--temp", temp)))
        ),
        measure=options.split_list_values("--measure", [part.lower() for part in measure or ()])
        or Grid.measure,
        text=text,
        chunks=chunks,
        prompts=prompts,
        requests=requests,
        max_prompts=max_prompts,
        max_tokens=max_tokens,
        repeats=repeats,
        sampling=Sampling(top_p=top_p, min_p=min_p, seed=seed).apply_options(top_k=top_k),
        raw=raw,
        reasoning=options.REASONING[reasoning],
    )
    if ray is not None and ray.strip() in ("", "local"):
        raise UsageError("--ray takes the address of a cluster that is running, or auto")
    if "text" not in grid.measured_parts and (max_kld, fail_above_kld) != (None, None):
        raise UsageError("--max-kld and --fail-above-kld need KLD; add quality to --measure")
    output_format = report.choose_format(format, as_json, None)
    comparison, samples = _run_comparison(grid, RecommendationLimits(max_kld, max_memory), out, ray)
    report.write_comparison(output_format, comparison, lambda: samples, None)
    report.enforce_kld_limit(comparison, fail_above_kld)


def _parse_temperature(text: str) -> float:
    try:
        return float(text) + 0.0
    except ValueError:
        raise UsageError(f"--temp takes numbers, not {text!r}") from None


def _run_comparison(
    grid: Grid, limits: RecommendationLimits, out: Path | None, address: str | None
) -> tuple[Comparison, list[AnswerSample]]:
    from localspec.cli.countdown import ETADisplay
    from localspec.compare.plan import ComparisonPlan
    from localspec.compare.report import can_plot
    from localspec.compare.runner import ComparisonRunner
    from localspec.evaluation.output_directory import OutputDirectory
    from localspec.system.paths import get_home_directory

    backend_context = _create_backend(
        address
    )  # a missing Ray is reported before any model is fetched
    with terminal.ProgressBar() as bar:
        plan = ComparisonPlan(grid, bar, remote=address is not None)
    with backend_context as backend, ETADisplay() as display:
        runner = ComparisonRunner(plan, limits, backend)
        directory: OutputDirectory | None = OutputDirectory(
            out or get_home_directory() / "comparisons" / runner.run_id
        )
        if not out and grid.prompts and plan.prompts:
            terminal.print_notice(
                "your prompts are saved only with --out DIR, so this can't resume"
            )
            directory = None
        comparison, samples = runner.run_comparison(directory, display)
    if directory:
        reused = (
            f", with {runner.reused_cell_count} cells from before"
            if runner.reused_cell_count
            else ""
        )
        html_hint = "" if can_plot() else "; the extra `plot` would add an HTML page"
        terminal.print_notice(f"saved in {directory.path}{reused}{html_hint}")
    return comparison, samples


def _create_backend(address: str | None) -> AbstractContextManager[ExecutionBackend]:
    from localspec.compare.runner import run_locally

    if address is None:
        return nullcontext(run_locally)
    try:
        from localspec.compare.cluster import connect_cluster
    except ImportError as error:
        install = "the extra `ray`; pip install '.[ray]' in the checkout"
        if sys.version_info >= (3, 15):
            install = "Python 3.14, because Ray has no build for Python 3.15 or later"
        raise LocalspecError(f"--ray needs {install}") from error
    return connect_cluster(address)
