"""`localspec chat`, and `localspec chats` for saved chats."""

import gc
import json
import sys
from pathlib import Path
from typing import Annotated, Literal

import typer

from localspec import LocalspecError, Request, UsageError
from localspec.cli import options, terminal
from localspec.cli.groups import (
    GenerationOptions,
    HardwareOptions,
    ModelOptions,
    expand_option_groups,
)

chats_app = typer.Typer(help="List, export and delete saved chats.", rich_markup_mode=None)

ChatId = Annotated[str, typer.Argument(metavar="ID", help="A prefix of a chat's id, or last.")]


@expand_option_groups
def run_chat(
    resume: Annotated[
        str | None, typer.Option(metavar="ID", help="Resume a saved chat, or the last one.")
    ] = None,
    no_save: Annotated[bool, typer.Option("--no-save", help="Don't save the chat.")] = False,
    system: options.System = None,
    *,
    model_options: ModelOptions,
    generation_options: GenerationOptions,
    hardware_options: HardwareOptions,
) -> None:
    """Chat in the terminal, and see which tokens were drafted."""
    from localspec.chat import archive
    from localspec.chat.app import ChatApp
    from localspec.chat.session import Session
    from localspec.chat.settings import PLAIN, Settings

    # Not `build_request`: its validation loads the plugins, which only the worker process needs.
    request = Request(
        prompt=(),
        accept=PLAIN if generation_options.plain else generation_options.accept,
        max_draft=generation_options.max_draft,
        sampling=generation_options.build_sampling(),
        max_tokens=generation_options.token_limit,
        reasoning=options.REASONING[generation_options.reasoning],
        stop=tuple(generation_options.stop or ()),
    )
    settings = Settings(
        hardware_options.build_setup(model_options.model, model_options.draft), request
    )
    session = Session(
        settings, system, save=not no_save, restores_model=model_options.model is None
    )
    if resume is not None:
        session.load_chat(archive.find_chat_id(resume))
        if system is not None:
            session.set_system_prompt(system)
    if not all(stream and stream.isatty() for stream in (sys.stdin, sys.stderr)):
        raise UsageError("chat needs a terminal; for pipes and scripts there is `localspec run`")
    app = ChatApp(session)
    gc.freeze()  # a full collection would take CPU time from the worker's threads
    app.run()
    if session.has_unsaved_changes:
        raise LocalspecError("the latest messages of this chat could not be saved")
    if session.chat_file and session.chat_file.exists:
        terminal.print_notice(
            f"to resume this chat: localspec chat --resume {session.chat_file.id}"
        )
    raise typer.Exit(app.return_code or 0)


@chats_app.command("list")
def list_chats(as_json: options.Json = False) -> None:
    """Show the saved chats, the latest first."""
    from localspec.chat import archive

    rows = [
        (summary.id, f"{summary.modified:%Y-%m-%d %H:%M}", summary.title)
        for summary in archive.list_chats()
    ]
    if as_json:
        chats = [dict(zip(("id", "changed", "title"), row, strict=True)) for row in rows]
        terminal.write_output(json.dumps({"chats": chats}) + "\n")
    else:
        terminal.print_table([("ID", "CHANGED", "TITLE"), *rows])


@chats_app.command("export")
def export_chat(
    id_prefix: ChatId,
    format: Annotated[Literal["markdown", "json"], typer.Option(help="For stdout.")] = "markdown",
    output: Annotated[
        Path | None,
        typer.Option("-o", "--output", metavar="FILE", help="A new .md or .json file to write."),
    ] = None,
) -> None:
    """Print a chat as Markdown, or as JSON with OpenAI's messages."""
    from localspec.chat import archive

    chat = archive.read_chat(archive.find_chat_id(id_prefix))
    if output:
        archive.export_chat(output, chat)
    else:
        terminal.write_output(archive.format_chat(chat, format))


@chats_app.command("delete")
def delete_chat(id_prefix: ChatId) -> None:
    """Delete a chat permanently."""
    from localspec.chat import archive

    archive.delete_chat(chat_id := archive.find_chat_id(id_prefix))
    terminal.print_notice(f"deleted {chat_id}")
