"""The drop-in, with llama-cpp-python as the oracle."""

import json
import pickle
import warnings

import jsonschema
import llama_cpp
import numpy as np
import pytest
from llama_cpp.llama_speculative import LlamaPromptLookupDecoding

from localspec import ModelError, UsageError, dropin
from localspec.dropin import Drafts, Llama
from localspec.store.fetch import fetch_model
from localspec.store.reference import parse_reference
from schemas import SCHEMAS

pytestmark = pytest.mark.filterwarnings("error:localspec")

MESSAGES = [{"role": "user", "content": "What is the capital of France?"}]
USER_DETAIL_FUNCTION = {"name": "UserDetail", "parameters": SCHEMAS["person"]}
TOOL_CALL_ARGUMENTS = {
    "messages": [{"role": "user", "content": "Extract: Jason is 25 years old"}],
    "tools": [{"type": "function", "function": USER_DETAIL_FUNCTION}],
    "tool_choice": {"type": "function", "function": {"name": "UserDetail"}},
}


def describe_structure(value):
    if isinstance(value, dict):
        return {key: describe_structure(item) for key, item in value.items()}
    return [describe_structure(item) for item in value] if isinstance(value, list) else type(value)


def get_text(response):
    return response["choices"][0]["text"]


@pytest.fixture(scope="module")
def llama_pair():
    fetch_model(parse_reference("smollm2-135m"))
    options = {
        "model_path": str(fetch_model(parse_reference("smollm2-360m"))),
        "n_ctx": 1024,
        "verbose": False,
    }
    pair = Llama(**options), llama_cpp.Llama(**options, n_threads=2)
    yield pair
    for llama in pair:
        llama.close()


def call_both(llama_pair, method, *arguments, chat_format="chat_template.default", **options):
    """Return the drop-in's and the original's responses, which must have the same structure."""
    responses = []
    for llama in llama_pair:
        llama.chat_format = chat_format
        response = getattr(llama, method)(*arguments, temperature=0, **options)
        responses.append(list(response) if options.get("stream") else response)
    samples = [
        response[:2] + response[-1:] if options.get("stream") else response
        for response in responses
    ]
    assert describe_structure(samples[0]) == describe_structure(samples[1])
    return responses


@pytest.mark.hub
@pytest.mark.parametrize("stream", [False, True])
class TestReadme:
    """Each kind of text call in llama-cpp-python's README."""

    def get_message_field(self, response, key="content"):
        if isinstance(response, dict):
            return response["choices"][0]["message"][key]
        return [chunk["choices"][0]["delta"].get(key) for chunk in response]

    def test_completion(self, llama_pair, stream):
        options = {"max_tokens": 6, "stop": ["Q:", "\n"], "echo": True, "stream": stream}
        actual, expected = call_both(llama_pair, "__call__", "1, 2, 3, 4,", **options)
        assert llama_pair[0].engine.has_draft
        if stream:
            assert [chunk["choices"] for chunk in actual] == [
                chunk["choices"] for chunk in expected
            ]
        else:
            assert (actual["choices"], actual["usage"]) == (expected["choices"], expected["usage"])

    @pytest.mark.parametrize("format", ["chat_template.default", "chatml"])
    def test_chat(self, llama_pair, stream, format):
        actual, expected = call_both(
            llama_pair, "create_chat_completion", MESSAGES, stream=stream, chat_format=format
        )
        assert self.get_message_field(actual) == self.get_message_field(expected)

    @pytest.mark.parametrize(
        "format",
        [
            {"type": "json_object"},
            {"type": "json_object", "schema": SCHEMAS["sentiment"]},
            {"type": "json_schema", "json_schema": {"schema": SCHEMAS["grid"]}},
        ],
    )
    def test_json(self, llama_pair, stream, format):
        options = {"response_format": format, "max_tokens": 80, "stream": stream}
        actual, _ = call_both(
            llama_pair, "create_chat_completion", MESSAGES, chat_format="chatml", **options
        )
        value = json.loads("".join(filter(None, self.get_message_field(actual))))
        jsonschema.validate(value, format.get("json_schema", format).get("schema", {}))

    @pytest.mark.parametrize("format", ["chatml-function-calling", "chat_template.default"])
    def test_function_calling(self, llama_pair, stream, format):
        actual, _ = call_both(
            llama_pair,
            "create_chat_completion",
            **TOOL_CALL_ARGUMENTS,
            stream=stream,
            chat_format=format,
        )
        calls = self.get_message_field(actual, "tool_calls")
        calls = [delta[0] for delta in calls if delta] if stream else calls
        arguments = json.loads("".join(call["function"]["arguments"] for call in calls))
        assert (arguments["name"], arguments["age"]) == ("Jason", 25)

    def test_openai_v1(self, llama_pair, stream):
        llama_pair[0].chat_format = "chatml"
        response = llama_pair[0].create_chat_completion_openai_v1(
            MESSAGES, temperature=0, stream=stream
        )
        parts = (
            [chunk.choices[0].delta for chunk in response]
            if stream
            else [response.choices[0].message]
        )
        assert "Paris" in "".join(part.content or "" for part in parts)


@pytest.fixture
def load_llama(tiny_model):
    """Loads F32 weights, so that both implementations round equally."""

    def create_llama(llama_class=Llama, **options):
        return llama_class(str(tiny_model(quant="F32")), verbose=False, **options)

    return create_llama


GREEDY = {"temperature": 0, "max_tokens": 12}


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"repeat_penalty": 3.0, "frequency_penalty": 1.0},
        {"grammar": dropin.LlamaGrammar.from_string('root ::= [0-9]{4} "!"')},
        {"grammar": dropin.LlamaGrammar.from_string('root ::= "a" "é"+')},
        {"stopping_criteria": dropin.StoppingCriteriaList([lambda ids, logits: len(ids) > 9])},
    ],
)
def test_engine_output_equals_the_original(load_llama, options):
    prompt = bytes(range(65, 72)).decode()
    actual, expected = (
        load_llama(llama_class)(prompt, **GREEDY, **options)
        for llama_class in (Llama, llama_cpp.Llama)
    )
    assert (actual["choices"], actual["usage"]) == (expected["choices"], expected["usage"])


@pytest.mark.parametrize("last_n_tokens_size", [-1, 0, 64])
def test_penalty_window_matches_the_original(load_llama, last_n_tokens_size):
    options = GREEDY | {"presence_penalty": -50.0, "top_k": -1}
    with warnings.catch_warnings(action="ignore"):  # -1 falls back
        actual, expected = (
            load_llama(llama_class, last_n_tokens_size=last_n_tokens_size)("hello", **options)
            for llama_class in (Llama, llama_cpp.Llama)
        )
    assert actual["choices"] == expected["choices"]


@pytest.mark.parametrize(
    ("name", "value"),
    [("mirostat_mode", 2), ("typical_p", 0.5), ("logit_bias", {65: 99}), ("top_p", 2.0)],
)
def test_unsupported_call_arguments_fall_back_with_a_warning(load_llama, name, value):
    llama = load_llama()
    options = {"seed": 3, "max_tokens": 12}
    initial_text = get_text(llama("hello", **options))
    with pytest.warns(UserWarning, match=name.replace("_", ".")):
        response = llama("hello", **options, **{name: value})
    assert get_text(response) == get_text(
        load_llama(llama_cpp.Llama)("hello", **options, **{name: value})
    )
    assert get_text(llama("hello", **options)) == initial_text


@pytest.mark.parametrize(
    "options", [{"logits_all": True}, {"rope_freq_base": 99.0}, {"embedding": True}]
)
def test_unsupported_init_arguments_fall_back_with_a_warning(load_llama, options):
    with pytest.warns(UserWarning, match=next(iter(options))):
        llama = load_llama(**options)
    assert llama.engine is None
    if "logits_all" in options:
        assert len(llama("hi", logprobs=2, **GREEDY)["choices"][0]["logprobs"]["tokens"]) >= 12


def test_low_level_calls_continue_from_a_completion(load_llama):
    results = []
    for llama in (load_llama(), load_llama(llama_cpp.Llama)):
        llama("hello", **GREEDY)
        with warnings.catch_warnings(action="ignore"):
            state = llama.save_state()
        llama("something else", **GREEDY)
        llama.load_state(state)
        llama.eval([70, 71])
        results.append((llama.n_tokens, llama.sample(temp=0), llama.n_embd()))
    assert results[0] == results[1]


def test_generate_appends_tokens_passed_to_send(load_llama):
    llama, original = load_llama(), load_llama(llama_cpp.Llama)
    stream = llama.generate([65, 66], temp=0)
    tokens = [65, 66, next(stream), 67, 68]
    assert stream.send([67, 68]) == next(original.generate(tokens, temp=0))
    continuation = llama.generate([69], temp=0, reset=False)
    assert next(continuation) == next(original.generate([*tokens, 69], temp=0))


def test_unfinished_stream_does_not_affect_the_next_call(load_llama):
    llama = load_llama(draft_model=LlamaPromptLookupDecoding())
    expected = get_text(llama("hello", **GREEDY))
    next(unfinished := llama("other", stream=True, **GREEDY))
    assert get_text(llama("hello", **GREEDY)) == expected
    assert list(unfinished)[-1]["choices"][0]["finish_reason"] == "length"


def test_errors_and_pickling_match_the_original(load_llama):
    with pytest.raises(ValueError, match="Model path does not exist"):
        Llama("missing.gguf")
    llama = load_llama(n_ctx=0)
    with pytest.raises(ValueError, match="exceed context window of 512"):
        llama("x" * 600)
    assert llama("x" * 500, max_tokens=None)["usage"]["total_tokens"] <= 512
    copy = pickle.loads(pickle.dumps(llama))
    assert get_text(copy("hello", **GREEDY)) == get_text(llama("hello", **GREEDY))


def test_explicit_draft_model_must_share_the_vocabulary(load_llama, tiny_model):
    incompatible_draft = str(tiny_model(other_vocabulary=True))
    with pytest.raises(ModelError, match="vocabulary"):
        load_llama(draft=incompatible_draft)
    with pytest.raises(ModelError, match="vocabulary"):
        Drafts(tiny_model(), incompatible_draft)
    with pytest.raises(UsageError, match="target"):
        Drafts(draft=incompatible_draft)


def test_drafts_works_as_the_original_draft_model(load_llama, tiny_model):
    assert Drafts()(np.array([*range(30), *range(20)], np.intc)).tolist()[:2] == [20, 21]
    drafts = Drafts(tiny_model(), tiny_model(), least_chance=0.1)
    proposals = []
    llama = load_llama(
        llama_cpp.Llama, draft_model=lambda ids: proposals.append(drafts(ids)) or proposals[-1]
    )
    assert get_text(llama("hello", **GREEDY)) == get_text(
        load_llama(llama_cpp.Llama)("hello", **GREEDY)
    )
    assert 0 < len(proposals) < GREEDY["max_tokens"] - 1


def test_prompt_lookup_implies_logits_all_as_in_the_original(load_llama):
    llama, original = (
        load_llama(llama_class, draft_model=LlamaPromptLookupDecoding())
        for llama_class in (Llama, llama_cpp.Llama)
    )
    llama.create_chat_completion(MESSAGES, **GREEDY)  # stays on the engine, so it does not warn
    with pytest.warns(UserWarning, match="logprobs"):
        response = llama("hello", logprobs=1, echo=True, **GREEDY)
    assert response["choices"] == original("hello", logprobs=1, echo=True, **GREEDY)["choices"]
    with pytest.raises(ValueError, match="logits_all=False"):
        load_llama()("hello", logprobs=1)


@pytest.mark.parametrize("reader", ["scores", "eval_logits", "stopping_criteria"])
def test_logits_are_readable_with_prompt_lookup(load_llama, reader):
    def read_logits(llama_class):
        llama = load_llama(llama_class, draft_model=LlamaPromptLookupDecoding())
        rows = []
        if reader == "stopping_criteria":
            llama("hello", **GREEDY, stopping_criteria=lambda _, row: rows.append(row.copy()))
            return rows[1]
        llama("hello", **GREEDY)
        return getattr(llama, reader)[4]

    with pytest.warns(UserWarning, match="falls back"):
        actual = read_logits(Llama)
    np.testing.assert_allclose(actual, read_logits(llama_cpp.Llama), atol=0.05)


def test_a_rule_with_no_draft_model_warns_once(load_llama):
    with pytest.warns(UserWarning, match="top-k:3 applies only") as records:
        llama = load_llama(accept="top-k:3", draft="none")
        llama("hello", **GREEDY)
    assert len(records) == 1


REVERSED_JSON = '{"count": 5, "start": 7}'
READ_SCHEMA = {
    "type": "object",
    "properties": {
        "start": {"type": "integer"},
        "count": {"type": "integer"},
        "tags": {"type": "array", "items": {"type": "string"}, "uniqueItems": True},
    },
}


def build_tool(name, parameters):
    return {"type": "function", "function": {"name": name, "parameters": parameters}}


@pytest.fixture
def scripted_llama(tiny_model):
    """A model that generates REVERSED_JSON after any newline."""
    script = b'{"count":', b" 5,", b' "start":', b" 7}"
    return Llama(str(tiny_model(script=script, context=2048)), n_ctx=2048, verbose=False)


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("format", ["chat_template.default", "chatml-function-calling"])
@pytest.mark.parametrize(
    "options",
    [
        {"response_format": {"type": "json_object", "schema": READ_SCHEMA}},
        {
            "tools": [build_tool("read", READ_SCHEMA)],
            "tool_choice": build_tool("read", READ_SCHEMA),
        },
        {
            "functions": [{"name": "read", "parameters": READ_SCHEMA}],
            "function_call": {"name": "read"},
        },
        {"grammar": dropin.LlamaGrammar.from_json_schema(json.dumps(READ_SCHEMA))},
    ],
)
def test_properties_are_accepted_in_any_order_despite_unenforceable_keywords(
    scripted_llama, options, format, stream
):
    scripted_llama.chat_format = format
    response = scripted_llama.create_chat_completion(MESSAGES, stream=stream, **GREEDY, **options)
    parts = (
        [chunk["choices"][0]["delta"] for chunk in response]
        if stream
        else [response["choices"][0]["message"]]
    )
    texts = [
        part.get("content") or (part.get("function_call") or {}).get("arguments") for part in parts
    ]
    assert "".join(filter(None, texts)) == REVERSED_JSON


def test_the_called_tools_schema_applies_where_two_tools_have_one_gbnf(scripted_llama):
    def handle_chat(llama, **chat):
        grammar = llama_cpp.LlamaGrammar.from_json_schema(json.dumps(READ_SCHEMA))
        yield llama.create_completion("functions.re_read:\n", grammar=grammar, **GREEDY)

    bounded = READ_SCHEMA | {
        "properties": READ_SCHEMA["properties"] | {"count": {"type": "integer", "minimum": 9}}
    }
    tools = [build_tool("read", bounded), build_tool("re_read", READ_SCHEMA)]
    scripted_llama.chat_handler = handle_chat
    (response,) = scripted_llama.create_chat_completion(MESSAGES, tools=tools, stream=True)
    assert get_text(response) == REVERSED_JSON


def test_the_prompt_has_the_same_messages_as_the_originals(load_llama):
    roles = ["system", "user", "user", "system", "assistant", "tool", "user"]
    messages = [{"role": role, "content": f"text {n}"} for n, role in enumerate(roles)]
    prompts = []
    for llama in (load_llama(), load_llama(llama_cpp.Llama)):
        count = llama.create_chat_completion(messages, **GREEDY)["usage"]["prompt_tokens"]
        prompts.append(llama.detokenize(llama.input_ids[:count].tolist(), special=True))
    assert prompts[0] == prompts[1]
    assert all(message["content"].encode() in prompts[0] for message in messages)


def test_a_long_word_is_tokenized(tiny_model):
    llama = dropin.Llama(str(tiny_model(pre_tokenizer="gpt-4o")), verbose=False)
    assert len(llama.tokenize(b"a" * 60_000, add_bos=False)) == 60_000
