"""`localspec models`: the model store."""

import json
from typing import Annotated

import typer

from localspec.cli import options, terminal

app = typer.Typer(help="List, fetch and delete models.", rich_markup_mode=None)

ModelNames = Annotated[
    list[str], typer.Argument(metavar="MODEL...", help="NAME, NAME:QUANT or owner/repo:TAG.")
]


@app.command("list")
def list_models(as_json: options.Json = False) -> None:
    """List the catalog and the stored models."""
    from dataclasses import asdict

    from localspec.store.inventory import list_stored_models
    from localspec.system.hardware import format_gib

    models = list_stored_models()
    if as_json:
        terminal.write_output(json.dumps({"models": [asdict(model) for model in models]}) + "\n")
        return
    rows = [("MODEL", "DRAFT", "SIZE", "STORED")]
    for model in models:
        name = ":".join(filter(None, (model.name, model.quant)))
        size = format_gib(model.bytes) if model.bytes else "-"
        rows.append((name, model.draft or "-", size, ",".join(model.stored) or "-"))
    terminal.print_table(rows)


@app.command("pull")
def pull_models(names: ModelNames) -> None:
    """Download, convert and quantize as needed, and print the GGUF file's path."""
    from localspec.runtime.metadata import read_metadata
    from localspec.store.fetch import fetch_model
    from localspec.store.reference import parse_reference

    for model in [parse_reference(name) for name in names]:
        with terminal.ProgressBar() as progress_bar:
            path = read_metadata(fetch_model(model, progress_bar)).path
        terminal.write_output(f"{path}\n")


@app.command("remove")
def remove_models(names: ModelNames) -> None:
    """Delete one quantization, or all of a model's. Files outside the store are kept."""
    from localspec.store import inventory
    from localspec.system.hardware import format_gib

    for name in names:
        with terminal.ProgressBar() as progress_bar:
            freed_bytes = inventory.remove_model(name, progress_bar)
        terminal.print_notice(f"removed {name}, which frees {format_gib(freed_bytes)}")
