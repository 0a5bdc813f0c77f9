"""Runs one prompt through each front end's public interface, and normalizes the result."""

import asyncio
import json
import re
from dataclasses import dataclass, field, fields

import openai

from localspec import Engine, LocalspecError, Request, Sampling, Setup
from localspec.chat.session import Session
from localspec.chat.settings import Settings

SHORT_FLAGS = {"draft": "-md", "context": "-c", "gpu_layers": "-ngl", "max_tokens": "-n"}


class FrontEndError(Exception):
    """Its argument is the one-line error that a front end reported."""


@dataclass(frozen=True)
class FrontEndResult:
    text: str
    finish_reason: str
    generated_tokens: int
    prompt_tokens: int
    reasoning: str = ""
    accepted: int = field(default=0, compare=False)
    notices: str = field(default="", compare=False)


def build_flags(options):
    arguments = []
    for name, value in options.items():
        flag = SHORT_FLAGS.get(name, "--" + name.replace("_", "-"))
        arguments += [flag] if value is True else [flag, value]
    return arguments


def select_fields(config_class, options):
    return {each.name: options[each.name] for each in fields(config_class) if each.name in options}


def require_success(process):
    if process.returncode:
        outcome = process.returncode, process.stdout, process.stderr.count("\n")
        assert outcome == (1, "", 1), process.stderr
        raise FrontEndError(process.stderr)
    return process


class FrontEnds:
    """Each method decodes greedily. `options` are named as in the Python API."""

    def __init__(self, cli, serve, directory):
        self._cli = cli
        self._serve = serve
        self._directory = directory

    def run_api(self, model, prompt, **options):
        sampling = Sampling(temp=0, **select_fields(Sampling, options))
        try:
            with Engine(Setup(model, **select_fields(Setup, options))) as engine:
                result = engine.generate(
                    Request(prompt, sampling=sampling, **select_fields(Request, options))
                )
        except LocalspecError as error:
            raise FrontEndError(str(error)) from error
        stats = result.stats
        counts = stats.generated_tokens, stats.prompt_tokens, result.reasoning, stats.accepted
        return FrontEndResult(result.text, result.finish_reason, *counts, "\n".join(engine.notices))

    def run_cli(self, model, prompt, **options):
        command = "run", "-m", model, "--temp", 0, "--json"
        process = require_success(self._cli(*command, *build_flags(options), stdin=prompt.encode()))
        result = json.loads(process.stdout)
        stats = result["stats"]
        counts = stats["generated_tokens"], stats["prompt_tokens"], result["reasoning"]
        return FrontEndResult(
            result["text"], result["finish_reason"], *counts, stats["accepted"], process.stderr
        )

    def run_compare(self, model, prompt, *, accept="exact", draft="none", **options):
        (prompts_path := self._directory / "prompts.jsonl").write_text(
            json.dumps({"prompt": prompt})
        )
        output_directory = self._directory / f"out-{len(list(self._directory.iterdir()))}"
        command = (
            "compare",
            model,
            "--measure",
            "speed",
            "--temp",
            0,
            "--prompts",
            prompts_path,
            "--json",
        )
        grid = "--quants", model, "--accept", accept, "--drafts", draft, "--out", output_directory
        notices = json.loads(
            require_success(self._cli(*command, *grid, *build_flags(options))).stdout
        )["notices"]
        *_, sample = map(json.loads, (output_directory / "samples.jsonl").read_bytes().splitlines())
        text = sample["text"]
        timing = sample["timings"][-1]
        reasoning = "".join(sample["pieces"]).removesuffix(text)
        counts = timing["generated_tokens"], timing["prompt_tokens"], reasoning, timing["accepted"]
        return FrontEndResult(text, sample["finish_reason"], *counts, "\n".join(notices))

    def run_server(self, model, prompt, *, raw=False, grammar=None, **options):
        request_options = {"model": "", "temperature": 0, "extra_body": {"grammar": grammar}}
        try:
            with self._serve("-m", model, *build_flags(options)) as server:
                if raw:
                    response = server.client.completions.create(prompt=prompt, **request_options)
                else:
                    messages = [{"role": "user", "content": prompt}]
                    response = server.client.chat.completions.create(
                        messages=messages, **request_options
                    )
        except openai.BadRequestError as error:
            raise FrontEndError(error.body["message"]) from error
        except ChildProcessError as error:
            assert re.fullmatch(r"localspec: error: .*\n", str(error))
            raise FrontEndError(str(error)) from error
        (choice,) = response.choices
        usage = response.usage
        text = choice.text if raw else choice.message.content
        reasoning = "" if raw else getattr(choice.message, "reasoning_content", "")
        counts = usage.completion_tokens, usage.prompt_tokens, reasoning
        accepted = response.timings["draft_n_accepted"]
        return FrontEndResult(text, choice.finish_reason, *counts, accepted, server.notices)

    def run_chat(self, model, prompt, **options):
        """Uses the session and its worker process, without the UI."""
        settings = Settings(Setup(str(model))).replace_fields(temp=0, **options)
        session = Session(settings, None, save=False)
        session.send_message(prompt)
        asyncio.run(run_until_idle(session))
        if errors := [notice.text for notice in session.notices if notice.is_error]:
            raise FrontEndError(errors[0])
        answer = session.chat.turns[-1]
        return FrontEndResult(
            text=answer.text,
            finish_reason=answer.run.finish,
            generated_tokens=len(answer.marks),
            prompt_tokens=answer.run.prompt_tokens,
            reasoning=answer.reasoning,
            accepted=sum(token.source != "target" for token in answer.marks),
            notices="\n".join(notice.text for notice in session.notices),
        )


async def run_until_idle(session):
    task = asyncio.create_task(session.run_actions())
    async with asyncio.timeout(120):
        while not session.is_idle:
            await asyncio.sleep(0.01)
    task.cancel()
    session.close()
