"""`localspec report`: renders a saved comparison or verification in any format."""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Option

from localspec import LocalspecError, UsageError
from localspec.cli import options, terminal

if TYPE_CHECKING:
    from localspec.compare.results import AnswerSample, Comparison

SUFFIXES = {".json": "json", ".csv": "csv", ".md": "markdown", ".html": "html", ".txt": "tables"}


def show_report(
    path: Annotated[Path, Argument(metavar="DIR", help="Where `compare` or `verify` saved it.")],
    format: options.Format = None,
    as_json: options.Json = False,
    output: Annotated[
        Path | None,
        Option("-o", "--output", metavar="FILE", help="Write here, in the format of its suffix."),
    ] = None,
    max_kld: options.MaxKld = None,
    max_memory: options.MaxMemory = None,
    fail_above_kld: options.FailAboveKld = None,
) -> None:
    """Show saved results again, or export them. New limits give a new recommendation."""
    from localspec.compare.recommendation import RecommendationLimits, add_recommendation
    from localspec.compare.storage import load_comparison, load_samples
    from localspec.evaluation.output_directory import RESULTS_FILE, SAMPLES_FILE, OutputDirectory
    from localspec.verify import results
    from localspec.verify.report import render_verification

    output = None if str(output) == "-" else output
    output_format = choose_format(format, as_json, output)
    directory = OutputDirectory(path.parent if path.name == RESULTS_FILE else path)
    saved_files = ((directory.path / name).resolve() for name in (RESULTS_FILE, SAMPLES_FILE))
    if output and output.resolve() in saved_files:
        raise UsageError(f"{output} is a part of the comparison itself; choose another file")
    if directory.read_field("kind") == results.KIND:
        if (max_kld, max_memory, fail_above_kld) != (None, None, None):
            raise UsageError(f"{path} contains a verification, which takes no limits")
        verification = directory.load_results(results.Verification, results.FORMAT)
        _write_report(render_verification(output_format, verification), output)
        return
    comparison = load_comparison(directory)
    if (max_kld, max_memory) != (None, None):
        saved = comparison.recommendation or RecommendationLimits()
        max_kld = saved.max_kld if max_kld is None else max_kld
        max_memory = saved.max_memory if max_memory is None else max_memory
        comparison = add_recommendation(comparison, RecommendationLimits(max_kld, max_memory))
    write_comparison(output_format, comparison, lambda: load_samples(directory), output)
    enforce_kld_limit(comparison, fail_above_kld)


def choose_format(format: str | None, as_json: bool, output: Path | None) -> str:
    if as_json and format not in (None, "json"):
        raise UsageError(f"--json and --format {format} can't both be printed")
    suffix_format = SUFFIXES.get(output.suffix.lower()) if output else "table"
    if not (selected := "json" if as_json else format or suffix_format):
        raise UsageError(f"give --format, or a file name that ends in {', '.join(SUFFIXES)}")
    if selected == "html":
        from localspec.compare.report import require_plot

        require_plot()
    return selected


def write_comparison(
    format: str,
    comparison: Comparison,
    samples: Callable[[], Sequence[AnswerSample]],
    output: Path | None,
) -> None:
    from localspec.compare.report import render_comparison
    from localspec.evaluation.redaction import PathRedactor

    if output and format in ("table", "tables"):  # a file gets redacted commands too
        comparison = PathRedactor(comparison).redact_paths(comparison)
    _write_report(render_comparison(format, comparison, samples), output)


def _write_report(text: str, output: Path | None) -> None:
    if output is None:
        return terminal.write_output(text)
    try:
        output.write_text(text, encoding="utf-8", errors="replace", newline="")
    except OSError as error:
        raise LocalspecError(f"can't write {output}: {error.strerror}") from error


def enforce_kld_limit(comparison: Comparison, limit: float | None) -> None:
    """Raise if a quant's mean KLD exceeds `limit`, or if it was not measured."""
    from localspec.compare.ranking import QualityRanking

    if limit is None:
        return
    klds = {row.quant: row.quality and row.quality.kld_mean.value for row in comparison.rows}
    if exceeding := [f"{quant} ({kld:.4g})" for quant, kld in klds.items() if kld and kld > limit]:
        raise LocalspecError(f"mean KLD is above {limit:g} for {', '.join(exceeding)}")
    if None in klds.values() or not comparison.complete:
        raise LocalspecError("--fail-above-kld needs a finished comparison that measured KLD")
    if not QualityRanking(comparison).has_baseline:
        raise LocalspecError(
            f"--fail-above-kld needs a more precise reference than {comparison.reference.quant}, "
            "which is one of the compared files; give --reference an F16 or BF16 model"
        )
