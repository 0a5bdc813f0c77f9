"""`localspec run`: generates the completion of one prompt."""

import dataclasses
import gc
import json
import sys
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

import localspec
from localspec import UsageError
from localspec.cli import options, terminal
from localspec.cli.groups import (
    GenerationOptions,
    HardwareOptions,
    ModelOptions,
    expand_option_groups,
)
from localspec.system.files import read_text

if TYPE_CHECKING:
    from localspec import Engine, Request, Result


@dataclasses.dataclass(frozen=True)
class ConstraintOptions:
    schema: options.Schema = None
    schema_file: options.SchemaFile = None
    grammar: options.Grammar = None
    grammar_file: options.GrammarFile = None
    regex: options.Regex = None

    def read_request_fields(self) -> dict[str, Any]:
        schema = _read_text_or_file(self.schema, self.schema_file, "JSON Schema")
        fields = {
            "grammar": _read_text_or_file(self.grammar, self.grammar_file, "grammar"),
            "regex": self.regex,
        }
        if schema is None:
            return fields
        try:
            value = json.loads(schema)
        except (ValueError, RecursionError) as error:
            hint = "" if self.schema_file else "; for a file, use -jf"
            raise UsageError(f"the JSON Schema is not JSON: {error}{hint}") from error
        if not isinstance(value, dict):
            raise UsageError("the JSON Schema must be an object")
        return {"json_schema": value, **fields}


def _read_text_or_file(text: str | None, file: Path | None, name: str) -> str | None:
    if file and text is not None:
        raise UsageError(f"the {name} is specified twice: as text and as a file")
    return read_text(file, str(file)) if file else text


@expand_option_groups
def run_prompt(
    text: Annotated[
        str | None, typer.Argument(metavar="PROMPT", help="Piped input is added after it.")
    ] = None,
    prompt: options.Prompt = None,
    file: options.PromptFile = None,
    system: options.System = None,
    raw: options.Raw = False,
    as_json: options.Json = False,
    *,
    models: ModelOptions,
    generation: GenerationOptions,
    constraint: ConstraintOptions,
    hardware: HardwareOptions,
) -> None:
    """Answer one prompt. The text goes to stdout, and a line of statistics to stderr."""
    from localspec.plugin import get_rule_notice

    content = _read_prompt(text, prompt, file, raw=raw)
    messages = [localspec.Message("system", system or ""), localspec.Message("user", content)]
    request = generation.build_request(
        content if system is None else messages, raw=raw, **constraint.read_request_fields()
    )
    setup = hardware.build_setup(models.model, models.draft if request.max_draft else "none")
    with terminal.ProgressBar() as bar, localspec.Engine(setup, bar) as engine:
        bar.clear_bar()
        rule_notice = get_rule_notice(request.accept, has_draft=engine.has_draft)
        for notice in filter(None, (*engine.notices, rule_notice)):
            terminal.print_notice(notice)
        result = _stream_result(engine, request, bar, echo=not as_json)
        if as_json:
            terminal.write_output(json.dumps(dataclasses.asdict(result)) + "\n")
        terminal.write_output(_format_stats(result, request, engine) + "\n", stderr=True)
    if result.finish_reason == "cancelled":
        raise typer.Exit(terminal.INTERRUPT_EXIT_CODE)


def _read_prompt(text: str | None, prompt: str | None, file: Path | None, *, raw: bool) -> str:
    """Join the argument, -p, -f and stdin, with an empty line between them."""
    inputs = [read_text(file, str(file))] if file else []
    if sys.stdin and not sys.stdin.isatty():
        inputs.append(read_text(sys.stdin.fileno(), "the piped input"))
    # Editors add trailing newlines. A raw prompt loses only one, because the model continues it.
    parts = [
        text,
        prompt,
        *(part.removesuffix("\n") if raw else part.rstrip("\n") for part in inputs),
    ]
    if not any(parts):
        raise UsageError("there is no prompt; pass it as an argument, with -f, or on stdin")
    return "\n\n".join(part for part in parts if part)


def _stream_result(
    engine: Engine, request: Request, bar: terminal.ProgressBar, *, echo: bool
) -> Result:
    """Print the text as it is generated, if `echo`. SIGINT returns the partial result."""
    gc.freeze()  # a full collection would otherwise take as long as a forward pass
    with terminal.cancel_on_interrupt() as cancel:
        for event in engine.stream(request, cancel):
            bar.clear_bar()
            if isinstance(event, localspec.Result):
                result = event
            elif echo:
                terminal.write_output(event.reasoning, stderr=True)
                terminal.write_output(event.text)
    if echo and not result.text.endswith("\n"):
        terminal.write_output("\n")
    return result


def _format_stats(result: Result, request: Request, engine: Engine) -> str:
    stats = result.stats
    sampling = request.sampling.resolve_defaults(engine.sampling_defaults)
    parts = [f"{stats.generated_tokens} tokens at {stats.tokens_per_second:.1f}/s"]
    if stats.drafted:
        parts.append(f"{stats.generated_tokens / stats.target_passes:.1f} per pass")
    if stats.relaxed:
        parts.append(f"{stats.relaxed} relaxed by {request.accept}")
    parts.append(f"prompt of {stats.prompt_tokens} in {stats.prompt_seconds:.2f} s")
    if sampling.temp and sampling.seed is None:
        parts.append(f"seed {result.seed}")
    if result.finish_reason == "length" and stats.generated_tokens != request.max_tokens:
        parts.append("truncated by the context (-c)")
    if result.finish_reason == "cancelled":
        parts.append("interrupted")
    return " | ".join(parts)
