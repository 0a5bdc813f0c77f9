"""`localspec serve`: an OpenAI-compatible server."""

import gc
from importlib.util import find_spec
from pathlib import Path
from typing import Annotated

from typer import Option

import localspec
from localspec import LocalspecError, UsageError
from localspec.cli import terminal
from localspec.cli.groups import (
    GenerationOptions,
    HardwareOptions,
    ModelOptions,
    expand_option_groups,
)


@expand_option_groups
def run_server(
    host: Annotated[
        str, Option("--host", metavar="HOST", help="Any but a loopback address needs --api-key.")
    ] = "127.0.0.1",
    port: Annotated[
        int, Option("--port", metavar="N", min=0, max=65535, help="0 selects a free port.")
    ] = 8080,
    api_key: Annotated[
        str | None,
        Option(
            "--api-key", metavar="KEY", envvar="LOCALSPEC_API_KEY", help="Clients must send it."
        ),
    ] = None,
    alias: Annotated[
        str | None, Option("-a", "--alias", metavar="NAME", help="The model's name in responses.")
    ] = None,
    queue_size: Annotated[
        int, Option("--queue", metavar="N", min=0, help="How many requests may wait.")
    ] = 64,
    no_constrain_tools: Annotated[
        bool, Option("--no-constrain-tools", help="Don't constrain calls to their tools' schemas.")
    ] = False,
    *,
    model_options: ModelOptions,
    generation_options: GenerationOptions,
    hardware_options: HardwareOptions,
) -> None:
    """Serve OpenAI's API. Generation options are defaults, which a request may override."""
    if api_key is not None and not (
        api_key.isascii() and api_key.isprintable() and api_key == api_key.strip() != ""
    ):
        raise UsageError("--api-key must be printable ASCII, with no space at either end")
    if not (find_spec("fastapi") and find_spec("uvicorn")):
        raise LocalspecError(
            "serve needs the extra `server`; in the checkout, pip install '.[server]'"
        )
    from localspec.engine.loading import resolve_references
    from localspec.plugin import get_rule_notice
    from localspec.server import app
    from localspec.server.request_queue import RequestQueue

    defaults = generation_options.build_request("", constrain_tools=not no_constrain_tools)
    setup = hardware_options.build_setup(
        model_options.model, model_options.draft if defaults.max_draft else "none"
    )
    with app.open_listener(host, port, api_key) as listener:
        with terminal.ProgressBar() as progress_bar:
            request_queue = RequestQueue(lambda: localspec.Engine(setup, progress_bar), queue_size)
            progress_bar.disable_output()
        rule_notice = get_rule_notice(defaults.accept, has_draft=request_queue.engine.has_draft)
        for notice in filter(None, (*request_queue.engine.notices, rule_notice)):
            terminal.print_notice(notice)
        target = resolve_references(setup)[0]
        is_local_file = isinstance(target.source, Path) and not target.entry
        model_name = alias or (Path(str(target)).name if is_local_file else str(target))
        asgi_app = app.create_app(request_queue, model_name, defaults, api_key)
        url_host = f"[{host}]" if ":" in host else host
        terminal.print_notice(
            f"serving {model_name} at http://{url_host}:{listener.getsockname()[1]}/v1"
        )
        gc.freeze()  # a full collection would stall decoding for as long as a forward pass
        app.run_app(asgi_app, listener)
