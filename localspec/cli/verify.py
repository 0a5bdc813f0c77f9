"""`localspec verify`: checks that an endpoint runs the model that it claims to."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from localspec import LocalspecError
from localspec.cli import options, terminal
from localspec.cli.groups import HardwareOptions, expand_option_groups
from localspec.cli.report import choose_format


def _build_model_name_option(option: str, help: str) -> object:
    return Option(option, metavar="NAME", help=f"{help}  [default: the only one listed]")


@expand_option_groups
def run_verification(
    url: Annotated[str, Argument(metavar="URL", help="The API's base, with or without /v1.")],
    model: options.ComparedModel = None,
    quants: options.Quants = None,
    check: Annotated[
        options.ListValues,
        options.build_list_option(
            "--check", help="tools, quant, acceptance or temperature.", default="all"
        ),
    ] = None,
    endpoint_model: Annotated[
        str | None, _build_model_name_option("--endpoint-model", "The model to ask for.")
    ] = None,
    reference_url: Annotated[
        str | None, Option(metavar="URL", help="An endpoint to hold tool calls against.")
    ] = None,
    reference_model: Annotated[
        str | None, _build_model_name_option("--reference-model", "The model there.")
    ] = None,
    requests: options.Requests = None,
    seed: Annotated[
        int, Option("-s", "--seed", metavar="N", min=0, max=10**7, help="Picks the prompts.")
    ] = 0,
    timeout: Annotated[float, Option(metavar="SECONDS", help="For each request.")] = 120,
    retries: Annotated[int, Option(metavar="N", min=0, max=20, help="For each request.")] = 3,
    parallel: Annotated[int, Option(metavar="N", min=1, max=64, help="Requests at a time.")] = 1,
    out: Annotated[
        Path | None, Option(metavar="DIR", help="Save here, so that the same command resumes.")
    ] = None,
    format: options.Format = None,
    as_json: options.Json = False,
    *,
    machine: HardwareOptions,
) -> None:
    """Check an OpenAI-compatible endpoint against a local model.

    LOCALSPEC_ENDPOINT_API_KEY holds its API key, and LOCALSPEC_REFERENCE_API_KEY the reference's.
    """
    from localspec.evaluation.output_directory import OutputDirectory
    from localspec.verify import report, runner
    from localspec.verify.config import VerifyConfig

    report.require_format(output_format := choose_format(format, as_json, None))
    config = VerifyConfig(
        url=url,
        setup=None if model is None else machine.build_setup(model, "none"),
        quants=options.split_list_values("--quants", quants),
        checks=options.split_list_values("--check", [item.lower() for item in check or ()]),
        endpoint_model=endpoint_model,
        reference_url=reference_url,
        reference_model=reference_model,
        cases_path=requests,
        seed=seed,
        timeout=timeout,
        retries=retries,
        parallel=parallel,
    )
    with terminal.ProgressBar() as bar:

        def print_notice(line: str) -> None:
            bar.clear_bar()
            terminal.print_notice(line)

        verification = runner.verify_endpoint(
            config, OutputDirectory(out) if out else None, bar, print_notice
        )
    terminal.write_output(report.render_verification(output_format, verification))
    if not verification.complete:
        resume_hint = (
            "the same command sends only those" if out else "with --out DIR, a run can resume"
        )
        missing_count = sum(item.failed + item.unsent for item in verification.requests)
        raise LocalspecError(f"{missing_count} requests got no answer; {resume_hint}")
