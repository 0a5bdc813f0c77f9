"""The official client, against SmolLM2-360M."""

import json
import math
import re

import jsonschema
import openai
import pydantic
import pytest

from schemas import SCHEMAS

pytestmark = pytest.mark.hub

FRANCE = [{"role": "user", "content": "What is the capital of France?"}]
WEATHER = [{"role": "user", "content": "What is the weather in Lisbon? Use a tool."}]
TOOLS = [
    {"type": "function", "function": {"name": name, "parameters": SCHEMAS[name]}}
    for name in ("weather", "sentiment")
]


@pytest.fixture(scope="module")
def client(serve):
    with serve("-m", "smollm2-360m", "-ngl", 0) as server:
        yield server.client


@pytest.fixture(params=["buffered", "streamed"])
def chat(request, client):
    """The OpenAI client accumulates the streamed chunks."""

    def send_request(messages=FRANCE, **options):
        options = {
            "model": "any",
            "messages": messages,
            "temperature": 0,
            "max_tokens": 60,
        } | options
        if request.param == "buffered":
            return client.chat.completions.create(**options)
        state = openai.lib.streaming.chat.ChatCompletionStreamState()
        usage = {"include_usage": True}
        for chunk in client.chat.completions.create(stream=True, stream_options=usage, **options):
            state.handle_chunk(chunk)
        return state.current_completion_snapshot

    return send_request


@pytest.fixture(params=["buffered", "streamed"])
def create_completion(request, client):
    """The text, the finish reason and the logprobs of each choice."""

    def send_request(prompt="The capital of France is", **options):
        stream = request.param == "streamed"
        response = client.completions.create(
            model="any", prompt=prompt, temperature=0, stream=stream, **options
        )
        choices = {}
        for choice in (
            choice for chunk in (response if stream else [response]) for choice in chunk.choices
        ):
            text, _, logprobs = choices.get(choice.index, ("", None, {}))
            for key, values in choice.logprobs or ():
                logprobs[key] = logprobs.get(key, []) + values
            choices[choice.index] = text + choice.text, choice.finish_reason, logprobs
        return list(choices.values())

    return send_request


def test_chat_completion_matches_the_run_command(kernels, chat, cli):
    response = chat(temperature=0.8, seed=5)
    run_output = cli("run", "-m", "smollm2-360m", "-s", 5, "-n", 60, "--json", FRANCE[0]["content"])
    run_output = json.loads(run_output.stdout)
    (choice,) = response.choices
    assert (choice.message.role, choice.message.content) == ("assistant", run_output["text"])
    assert choice.finish_reason == run_output["finish_reason"]
    usage = response.usage
    stats = run_output["stats"]
    assert usage.prompt_tokens == stats["prompt_tokens"]
    assert (
        usage.completion_tokens
        == len(run_output["tokens"])
        == usage.total_tokens - usage.prompt_tokens
    )
    assert (response.model, response.system_fingerprint) == (
        "smollm2-360m:Q8_0",
        "localspec-Q8_0-exact",
    )


@pytest.mark.parametrize("stream", [False, True])
def test_response_includes_timings_quant_and_rule(client, stream):
    messages = [{"role": "user", "content": "Count from 1 to 20."}]
    options = {"max_tokens": 40, "stream": stream, "extra_body": {"accept": "top-k:3"}}
    response = client.chat.completions.create(model="any", messages=messages, seed=1, **options)
    last = list(response)[-1] if stream else response
    assert (last.localspec["quant"], last.localspec["accept"]) == ("Q8_0", "top-k:3")
    timings = last.timings
    assert 0 < timings["draft_n_accepted"] <= timings["draft_n"]
    rate = (timings["predicted_n"] - 1) / timings["predicted_ms"] * 1000
    assert timings["predicted_per_second"] == pytest.approx(rate)


def test_prefix_is_cached_across_different_token_limits(chat):
    first = chat(max_tokens=6000)
    answer = {"role": "assistant", "content": first.choices[0].message.content}
    second = chat([*FRANCE, answer, {"role": "user", "content": "And of Spain?"}])
    assert "Madrid" in second.choices[0].message.content
    assert second.usage.prompt_tokens_details.cached_tokens >= first.usage.total_tokens - 1


def test_stop_strings_token_limit_and_content_parts(chat):
    assert chat(stop=["Paris", "zzz"]).choices[0].message.content == "The capital of France is "
    short = chat(max_completion_tokens=3)
    assert (short.choices[0].finish_reason, short.usage.completion_tokens) == ("length", 3)
    parts = [{"role": "user", "content": [{"type": "text", "text": FRANCE[0]["content"]}]}]
    assert (
        "Paris"
        in chat([{"role": "developer", "content": "Be brief."}, *parts]).choices[0].message.content
    )


def test_a_prefill_is_continued(client):
    messages = [*FRANCE, {"role": "assistant", "content": "The capital of France is"}]
    options = {"model": "any", "messages": messages, "temperature": 0, "stop": "."}
    response = client.chat.completions.create(**options)
    assert response.choices[0].message.content == "The capital of France is Paris"
    for echo, expected in ((False, " Paris"), (True, "The capital of France is Paris")):
        chunks = client.chat.completions.create(**options, stream=True, extra_body={"echo": echo})
        assert "".join(chunk.choices[0].delta.content or "" for chunk in chunks) == expected


def test_choices_use_consecutive_seeds(kernels, chat):
    poem = [{"role": "user", "content": "Write a poem."}]
    options = {"temperature": 1.2, "max_tokens": 12}
    texts = [choice.message.content for choice in chat(poem, n=2, seed=8, **options).choices]
    assert texts[0] != texts[1] == chat(poem, seed=9, **options).choices[0].message.content


def test_logprob_bytes_concatenate_to_the_content(chat):
    (choice,) = chat(logprobs=True, top_logprobs=5).choices
    entries = choice.logprobs.content
    assert b"".join(bytes(entry.bytes) for entry in entries).decode() == choice.message.content
    for entry in entries:
        top_logprobs = [alternative.logprob for alternative in entry.top_logprobs]
        assert (entry.top_logprobs[0].token, top_logprobs[0]) == (entry.token, entry.logprob)
        assert top_logprobs == sorted(top_logprobs, reverse=True)
        assert len(top_logprobs) == 5
        assert 0.5 < sum(map(math.exp, top_logprobs)) <= 1.00001


def test_completions_support_logprobs_echo_and_batches(create_completion):
    ((text, finish_reason, logprobs),) = create_completion(logprobs=2)
    assert (text[:6], finish_reason, len(logprobs["tokens"])) == (" Paris", "length", 16)
    full_text = "The capital of France is" + text
    offsets_and_tokens = zip(logprobs["text_offset"], logprobs["tokens"], strict=True)
    assert all(full_text.startswith(token, offset) for offset, token in offsets_and_tokens)
    assert create_completion(echo=True, stop=".") == [
        ("The capital of France is Paris", "stop", {})
    ]
    texts = [text for text, *_ in create_completion(["1, 2, 3,", "a, b, c,"], max_tokens=2)]
    assert texts == [" 4", " d,"]


def test_token_prompt_with_logit_bias(create_completion):
    assert create_completion([33, 34], max_tokens=2, logit_bias={"35": 100})[0][0] == "33"


def test_response_formats_constrain_the_output(chat):
    response_format = {
        "type": "json_schema",
        "json_schema": {"name": "x", "schema": SCHEMAS["sentiment"]},
    }
    answer = chat(response_format=response_format).choices[0].message.content
    jsonschema.validate(json.loads(answer), SCHEMAS["sentiment"])
    answer = chat(response_format={"type": "json_object"}).choices[0].message.content
    assert isinstance(json.loads(answer), dict)
    assert re.fullmatch(r"\d{4}", chat(extra_body={"regex": r"\d{4}"}).choices[0].message.content)
    grammar = {"grammar": 'root ::= "Lyon" | "Paris"'}
    assert chat(extra_body=grammar).choices[0].message.content == "Paris"


def test_client_parses_a_pydantic_response_format(client):
    class Capital(pydantic.BaseModel):
        country: str
        city: str

    options = {"model": "any", "messages": FRANCE, "temperature": 0}
    response = client.chat.completions.parse(response_format=Capital, **options)
    assert response.choices[0].message.parsed == Capital(country="France", city="Paris")


@pytest.mark.parametrize(
    "choice", ["required", {"type": "function", "function": {"name": "weather"}}]
)
def test_tool_call_round_trip(chat, choice):
    (first,) = chat(WEATHER, tools=TOOLS, tool_choice=choice, parallel_tool_calls=False).choices
    (call,) = first.message.tool_calls
    assert (first.finish_reason, first.message.content) == ("tool_calls", None)
    assert (call.type, call.function.name) == ("function", "weather")
    assert json.loads(call.function.arguments)["city"] == "Lisbon"
    result = {"role": "tool", "tool_call_id": call.id, "content": "Lisbon: 23 degrees and sunny"}
    (second,) = chat([*WEATHER, first.message, result], tools=TOOLS, tool_choice="none").choices
    assert "23" in second.message.content
    assert not second.message.tool_calls


def test_allowed_tools_restrict_the_calls(chat):
    allowed = {
        "mode": "required",
        "tools": [{"type": "function", "function": {"name": "sentiment"}}],
    }
    choice = {"type": "allowed_tools", "allowed_tools": allowed}
    (result,) = chat(WEATHER, tools=TOOLS, tool_choice=choice, modalities=["text"]).choices
    assert {call.function.name for call in result.message.tool_calls} == {"sentiment"}


def test_auto_tool_choice_returns_a_call_or_text(chat):
    """The logit bias bans the first token of a call's tag."""
    (text_choice,) = chat(tools=TOOLS, logit_bias={"44": -100}).choices
    assert (text_choice.finish_reason, text_choice.message.tool_calls) == ("stop", None)
    call = {"id": "1", "type": "function"}
    call["function"] = {"name": "weather", "arguments": '{"city": "Oslo"}'}
    example_turns = [
        {"role": "user", "content": "What is the weather in Oslo? Use a tool."},
        {"role": "assistant", "content": None, "tool_calls": [call]},
    ]
    (call_choice,) = chat([*example_turns, *WEATHER], tools=TOOLS).choices
    assert call_choice.finish_reason == "tool_calls"
    assert "Lisbon" in call_choice.message.tool_calls[0].function.arguments


def test_truncated_tool_call_finishes_with_length(chat):
    (choice,) = chat(WEATHER, tools=TOOLS, tool_choice="required", max_tokens=18).choices
    assert choice.finish_reason == "length"


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"temperature": -1}, "temperature"),
        ({"top_p": 2}, "top-p"),
        ({"top_logprobs": 21, "logprobs": True}, "top_logprobs"),
        ({"logit_bias": {"99999999999999999999999": 1}}, "no token"),
        ({"messages": []}, "messages"),
        ({"messages": [{"role": "assistant", "function_call": {"name": "a"}}]}, "function_call"),
        ({"messages": [{"role": "user", "content": [{"type": "image_url"}]}]}, "content.0.type"),
        ({"extra_body": {"accept": "all"}}, "acceptance rule"),
        ({"response_format": {"type": "json_object", "schema": {"not": {}}}}, "not"),
        ({"tools": TOOLS, "tool_choice": {"function": {"name": "other"}}}, "other"),
    ],
)
def test_invalid_request_error_names_the_cause(chat, options, cause):
    with pytest.raises(openai.BadRequestError, match=cause) as exception_info:
        chat(**options)
    assert exception_info.value.body.keys() == {"message", "type", "param", "code"}


def test_oversized_prompt_is_context_length_exceeded(chat):
    with pytest.raises(openai.BadRequestError, match="8,192") as exception_info:
        chat([{"role": "user", "content": "word " * 9000}])
    assert exception_info.value.code == "context_length_exceeded"


def test_models_routes_list_and_retrieve_the_model(client):
    (model,) = client.models.list()
    assert client.models.retrieve(model.id).id == "smollm2-360m:Q8_0"
    with pytest.raises(openai.NotFoundError):
        client.models.retrieve("other")
