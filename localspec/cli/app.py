"""The entry point: registers the commands, and maps each error to a line and an exit code."""

import re
import sys
from collections.abc import Sequence
from typing import Annotated, Any, NoReturn

import typer

from localspec.cli import chat, compare, doctor, models, report, run, serve, terminal, verify
from localspec.errors import LocalspecError, UsageError

app = typer.Typer(
    help="Speculative decoding for quantized GGUF models.",
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100},
)
app.command("run")(run.run_prompt)
app.command("chat")(chat.run_chat)
app.add_typer(chat.chats_app, name="chats")
app.command("compare")(compare.run_comparison)
app.command("report")(report.show_report)
app.command("serve")(serve.run_server)
app.command("verify")(verify.run_verification)
app.add_typer(models.app, name="models")
app.command("doctor")(doctor.run_doctor)


def _show_version(requested: bool) -> None:
    if requested:
        from importlib.metadata import version

        terminal.write_output(f"localspec {version('localspec')}\n")
        raise typer.Exit


@app.callback()
def _declare_global_options(
    version: Annotated[
        bool, typer.Option("--version", callback=_show_version, help="Show the version and exit.")
    ] = False,
) -> None:
    pass


def main() -> NoReturn:
    terminal.quit_on_interrupt()
    for stream in filter(None, (sys.stdout, sys.stderr)):
        stream.reconfigure(encoding="utf-8", errors="replace", newline="\n")  # type: ignore[union-attr]
    command = typer.main.get_command(app)
    arguments = sys.argv[1:] or ["--help"]
    try:
        _reject_unknown_options(command, arguments)
        exit_code = command.main(arguments, prog_name="localspec", standalone_mode=False)
    except typer.TyperException as error:
        exit_code = _report_error(error.format_message(), error.exit_code)
    except LocalspecError as error:
        exit_code = _report_error(str(error), error.exit_code)
    except OSError as error:
        exit_code = _report_error(str(error), 1)
    sys.exit(exit_code)


def _report_error(message: str, exit_code: int) -> int:
    terminal.print_notice("error: " + " ".join(message.splitlines()))
    return exit_code


def _reject_unknown_options(command: Any, arguments: Sequence[str]) -> None:
    """Raise UsageError for an option such as llama.cpp's `-mli`, which would parse as `-m li`."""
    remaining = iter(arguments)
    for argument in remaining:
        options = {name: option for option in command.params for name in option.opts}
        if argument == "--":
            return
        if argument in getattr(command, "commands", ()):
            command = command.commands[argument]
        elif argument.startswith("-") and argument in options:
            if not options[argument].is_flag:
                next(remaining, None)
        elif re.fullmatch(r"-[^-].+", name := argument.partition("=")[0]) and name not in options:
            hint = "; pass a prompt that starts with a dash with -p" if " " in name else ""
            raise UsageError(f"no such option: {name}{hint}")
