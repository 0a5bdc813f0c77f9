"""`localspec doctor`: diagnostics for the backend, the kernels and the models."""

import json
from dataclasses import asdict

import typer

from localspec.cli import options, terminal
from localspec.cli.groups import HardwareOptions, ModelOptions, expand_option_groups


@expand_option_groups
def run_doctor(
    as_json: options.Json = False, *, models: ModelOptions, hardware: HardwareOptions
) -> None:
    """Check the backend, the kernels, and whether the models fit in memory. Downloads nothing."""
    from localspec.engine.doctor import run_diagnostics

    diagnosis = run_diagnostics(hardware.build_setup(models.model, models.draft))
    if as_json:
        terminal.write_output(json.dumps(asdict(diagnosis)) + "\n")
    else:
        terminal.print_table([(finding.topic, finding.text) for finding in diagnosis.findings])
    if not diagnosis.ok:
        raise typer.Exit(1)
