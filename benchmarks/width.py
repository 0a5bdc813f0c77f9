"""How time and memory scale when the input of each command and API grows tenfold.

The models are tiny, with random weights, so the time is localspec's own overhead. Each case runs in
a subprocess, and is timed from its start to its exit.
"""

import argparse
import asyncio
import json
import os
import sys
import tempfile
from collections.abc import Callable
from itertools import cycle, islice
from pathlib import Path

from common import LOCALSPEC, measure_command, report_measurement, run_localspec, write_random_model

from localspec import Setup

type Command = list[object]
type PrepareCommand = Callable[[int], Command]
"""Creates the inputs for a size, and returns the command to time."""

CASES: dict[str, tuple[int, PrepareCommand]] = {}
SCHEMA = {"type": "array", "items": {"properties": {"a": {"type": "integer", "maximum": 9}}}}
GREEDY = "--temp", 0


def register_case(name: str, base_size: int) -> Callable[[PrepareCommand], PrepareCommand]:
    return lambda prepare_command: CASES.setdefault(name, (base_size, prepare_command))[1]


def get_model(**options: object) -> Path:
    path = Path("-".join(map(str, ["tiny", *options.values()])) + ".gguf")
    return write_random_model(path, context=2**17, stored="Q8_0", **options)


def write_file(name: str, text: str) -> str:
    Path(name).write_text(text, encoding="utf-8")
    return name


def build_call_command(function: Callable[..., None], *arguments: object) -> Command:
    """A command that calls `function` of this module, with `arguments` as strings."""
    return [sys.executable, __file__, "--call", function.__name__, *arguments]


def build_post_command(model_path: Path, body: dict) -> Command:
    return build_call_command(post_requests, model_path, write_file("body.json", json.dumps(body)))


def build_messages(history_length: int) -> list[dict[str, str]]:
    roles = islice(cycle(("user", "assistant")), history_length + 1)
    return [{"role": role, "content": f"message {index}"} for index, role in enumerate(roles)]


def save_chat(message_count: int) -> None:
    from localspec.chat.archive import ChatFile
    from localspec.chat.conversation import Chat, GenerationInfo, TokenInfo, Turn

    tokens = (TokenInfo(1, "a", "target", False, 0.5, 1, None, None),) * 200
    answer = Turn("assistant", "a" * 200, marks=tokens, run=GenerationInfo("", "", False, 0, 0, 1))
    ChatFile().save_chat(Chat(None, (Turn("user", "A question"), answer) * (message_count // 2)))


@register_case("run: tokens of prompt", 2000)
def prepare_long_prompt(size: int) -> Command:
    return [*LOCALSPEC, "run", "-m", get_model(), "-n", 200, "x" * size]


@register_case("run: tokens of answer", 1000)
def prepare_long_output(size: int) -> Command:
    models = "-m", get_model(), "-md", get_model(layers=1)
    return [*LOCALSPEC, "run", *models, *GREEDY, "-n", size, "hi"]


@register_case("run: tokens of JSON", 1000)
def prepare_long_json_output(size: int) -> Command:
    return [*prepare_long_output(size), "-j", json.dumps(SCHEMA | {"minItems": size})]


@register_case("run: vocabulary", 26_000)
def prepare_default_sampling(size: int) -> Command:
    return [*LOCALSPEC, "run", "-m", get_model(words=size), "-s", 1, "-n", 300, "hi"]


@register_case("run: vocabulary, with no top-k or min-p", 26_000)
def prepare_top_p_sampling(size: int) -> Command:
    return [*prepare_default_sampling(size), "--top-k", 0, "--min-p", 0]


@register_case("run: vocabulary, with no truncation", 26_000)
def prepare_untruncated_sampling(size: int) -> Command:
    return [*prepare_top_p_sampling(size), "--top-p", 1]


@register_case("run: vocabulary, with a schema", 26_000)
def prepare_constrained_sampling(size: int) -> Command:
    return [*prepare_default_sampling(size), "-j", json.dumps(SCHEMA | {"minItems": 300})]


@register_case("doctor: vocabulary", 26_000)
def prepare_doctor(size: int) -> Command:
    return [*LOCALSPEC, "doctor", "-m", get_model(words=size), "-md", get_model(words=size)]


@register_case("models list: catalog entries", 100)
def prepare_model_list(size: int) -> Command:
    entries = (f'[models.m{index}]\nsource = "a/b{index}"\n' for index in range(size))
    write_file("home/models.toml", "".join(entries))
    return [*LOCALSPEC, "models", "list"]


@register_case("compare: prompts", 16)
def prepare_compare_prompts(size: int) -> Command:
    path = write_file("prompts.txt", "".join(f"Question {index}\n" for index in range(size)))
    grid = "--quants", get_model(), "--chunks", 1, "--prompts", path, *GREEDY, "-n", 32
    return [*LOCALSPEC, "compare", get_model(), *grid, "--out", f"prompts-{size}"]


@register_case("report: prompts", 16)
def prepare_report(size: int) -> Command:
    run_localspec(*prepare_compare_prompts(size)[len(LOCALSPEC) :])
    return [*LOCALSPEC, "report", f"prompts-{size}", "-o", "page.html"]


@register_case("compare: chunks of text", 8)
def prepare_compare_chunks(size: int) -> Command:
    grid = "--quants", get_model(seed=1), "--reference", get_model(), "--measure", "text"
    return [*LOCALSPEC, "compare", *grid, "--text", write_file("text.txt", "ab c" * 128 * size)]


@register_case("compare: vocabulary", 26_000)
def prepare_compare_vocabulary(size: int) -> Command:
    grid = "--quants", get_model(words=size, seed=1), "--reference", get_model(words=size)
    return [*LOCALSPEC, "compare", *grid, "--chunks", 2, "--max-prompts", 2, "-n", 32]


@register_case("chat: messages, to resume and answer twice", 200)
def prepare_chat_resume(size: int) -> Command:
    save_chat(size)
    return build_call_command(resume_chat, get_model())


@register_case("chats export: messages", 200)
def prepare_chat_export(size: int) -> Command:
    save_chat(size)
    return [*LOCALSPEC, "chats", "export", "last"]


@register_case("chats list: chats", 100)
def prepare_chat_list(size: int) -> Command:
    for _ in range(size):
        save_chat(2)
    return [*LOCALSPEC, "chats", "list"]


@register_case("serve: messages, in 20 requests", 100)
def prepare_server_messages(size: int) -> Command:
    return build_post_command(get_model(), {"messages": build_messages(size)})


@register_case("serve: tools, in 20 requests", 25)
def prepare_server_tools(size: int) -> Command:
    functions = ({"name": f"t{index}", "parameters": SCHEMA["items"]} for index in range(size))
    tools = [{"function": function} for function in functions]
    return build_post_command(get_model(), {"messages": build_messages(0), "tools": tools})


@register_case("serve: vocabulary, in 20 requests for logprobs", 26_000)
def prepare_server_logprobs(size: int) -> Command:
    body = {"messages": build_messages(0), "logprobs": True, "top_logprobs": 20}
    return build_post_command(get_model(words=size), body)


@register_case("verify: tool cases", 24)
def prepare_verify_cases(size: int) -> Command:
    options = {"tools": [{"function": {"name": "t"}}], "max_tokens": 8}
    messages = ({"role": "user", "content": str(index)} for index in range(size))
    lines = (json.dumps(options | {"messages": [message]}) for message in messages)
    cases_path = write_file("cases.jsonl", "\n".join(lines))
    return build_call_command(verify_server, get_model(), cases_path)


@register_case("Engine: requests", 100)
def prepare_engine_requests(size: int) -> Command:
    return build_call_command(run_engine_requests, get_model(), size)


@register_case("drop-in: tokens of a streamed answer", 1000)
def prepare_dropin_stream(size: int) -> Command:
    return build_call_command(stream_dropin_completion, get_model(), size)


def resume_chat(model_path: str) -> None:
    from localspec.chat import archive
    from localspec.chat.app import ChatApp
    from localspec.chat.session import Session
    from localspec.chat.settings import Settings

    async def send_messages() -> None:
        session = Session(
            Settings(Setup(model_path, context=4096)).replace_fields(max_tokens=20), None, save=True
        )
        session.load_chat(archive.find_chat_id("last"))
        async with ChatApp(session).run_test():
            session.send_message("One more")
            session.send_message("And another")
            while not session.is_idle:
                await asyncio.sleep(0.01)
        sys.exit(session.notices[0].text if session.notices else 0)

    asyncio.run(send_messages())


def post_requests(model_path: str, body_path: str) -> None:
    from served import start_server

    with start_server("-m", model_path, "-n", 16) as (client, _):
        for _ in range(20):
            body = json.loads(Path(body_path).read_bytes())
            client.post("/chat/completions", body=body, cast_to=object)


def verify_server(model_path: str, cases_path: str) -> None:
    from served import start_server

    with start_server("-m", model_path) as (client, _):
        run_localspec("verify", client.base_url, "--check", "tools", "--requests", cases_path)


def run_engine_requests(model_path: str, request_count: str) -> None:
    from localspec import Engine, Request, Setup

    with Engine(Setup(model_path)) as engine:
        for index in range(int(request_count)):
            engine.generate(Request(f"Question {index}", 16))


def stream_dropin_completion(model_path: str, max_tokens: str) -> None:
    from localspec.dropin import Llama, LlamaGrammar

    llm = Llama(model_path, n_ctx=2**14, verbose=False)
    grammar = LlamaGrammar.from_string("root ::= [a-z]{16000}")
    for _ in llm("hi", max_tokens=int(max_tokens), temperature=0, stream=True, grammar=grammar):
        pass


def check_scaling(name: str, base_size: int, prepare_command: PrepareCommand) -> bool:
    base_seconds, base_rss = measure_command(*prepare_command(base_size))
    scaled_seconds, scaled_rss = measure_command(*prepare_command(10 * base_size))
    measurement = (
        f"{base_seconds:.1f} s and {scaled_seconds:.1f} s, "
        f"{base_rss >> 20} MiB and {scaled_rss >> 20} MiB"
    )
    growth_factor = max(scaled_seconds / base_seconds, scaled_rss / base_rss)
    return report_measurement(
        f"{name}, {base_size:,}", measurement, "10x at most", growth_factor <= 10
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", default="", help="run the cases whose names contain this")
    parser.add_argument("--call", nargs="+", help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.call:
        function_name, *function_arguments = arguments.call
        globals()[function_name](*function_arguments)
        return
    with tempfile.TemporaryDirectory() as directory:
        os.chdir(directory)
        os.environ["LOCALSPEC_HOME"] = str(Path("home").absolute())
        run_localspec("run", "-m", get_model(), "-n", 1, "to compile the kernels")
        passed = [
            check_scaling(name, base_size, prepare_command)
            for name, (base_size, prepare_command) in CASES.items()
            if arguments.only in name
        ]
    sys.exit(not all(passed))


if __name__ == "__main__":
    main()
