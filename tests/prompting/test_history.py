"""Every message's text is in the prompt, under every chat template in llama.cpp's sources."""

import itertools
import random
import re

import pytest

from localspec import ContextError, Message, ModelError, Request, Tool, ToolCall
from localspec.prompting.encoder import MAX_MESSAGES, encode_prompt
from localspec.prompting.template import ChatTemplate, load_chat_template
from localspec.prompting.turns import serialize_messages

pytestmark = pytest.mark.hub

NON_CHAT_TEMPLATES = "tts|translate"
TOOLS = [Tool("read", "Reads a file", {"properties": {"path": {"type": "string"}}})]
PATTERN_WORDS = [
    "system",
    "developer",
    "user",
    "assistant",
    "tool",
    "call",
    "text+call",
    "call+call",
]
CHAT_PATTERNS = [
    "system system user",
    "developer user assistant system user",
    "user user",
    "system assistant user",
    "system user assistant",
    "system",
]
AGENT_PATTERNS = [
    "system user call tool",
    "system user text+call+call tool tool text+call tool assistant user call tool user",
    "system user assistant call tool system",
]


@pytest.fixture(scope="module")
def vocabulary(tiny_model):
    with load_chat_template(tiny_model()) as template:
        yield template.vocabulary


@pytest.fixture
def load_template(vocabulary, llama_cpp_file):
    return lambda name: ChatTemplate(llama_cpp_file(f"{name}.jinja"), vocabulary)


def build_history(words):
    """Each content and each call has a unique text. Results answer the calls in order."""
    texts = (f"Text{index}." for index in itertools.count())
    messages = []
    pending_ids = []
    for word in words:
        if count := word.count("call"):
            content = next(texts) if "text" in word else ""
            paths = itertools.islice(texts, count)
            calls = [ToolCall("read", f'{{"path": "{path}"}}') for path in paths]
            pending_ids = [call.id for call in calls]
            messages.append(Message("assistant", content, calls))
        else:
            call_id = pending_ids.pop(0) if word == "tool" and pending_ids else ""
            messages.append(Message(word, next(texts), tool_call_id=call_id))
    return messages


def render_prompt(template, messages, **options):
    vocabulary = template.vocabulary
    tokens = encode_prompt(
        Request(messages, constrain_tools=False, **options), template, 10**6, 10**6
    )
    pieces = {
        token: vocabulary.get_piece(token) or vocabulary.get_token_text(token).encode()
        for token in set(tokens)
    }
    return b"".join(map(pieces.get, tokens)).decode()


def find_missing_texts(template, words, tools):
    messages = build_history(words)
    prompt = render_prompt(template, messages, tools=tools)
    return [text for text in re.findall(r"Text\d+\.", repr(messages)) if text not in prompt]


def test_every_template_renders_all_text_of_any_history(vocabulary, llama_cpp_files):
    paths = sorted(llama_cpp_files.glob("*.jinja"))
    assert len(paths) > 60
    for path in paths:
        template = ChatTemplate(path.read_text(encoding="utf-8"), vocabulary)
        rng = random.Random(path.name)
        cases = [(pattern.split(), ()) for pattern in CHAT_PATTERNS]
        cases += [(pattern.split(), TOOLS) for pattern in AGENT_PATTERNS]
        cases += [
            (rng.choices(PATTERN_WORDS, k=rng.randint(1, 8)), TOOLS if index % 2 else [])
            for index in range(12)
        ]
        for words, tools in cases:
            try:
                assert not find_missing_texts(template, words, tools), (path.name, words)
            except ModelError as error:
                assert re.search(NON_CHAT_TEMPLATES, path.name), (path.name, words, error)
                assert "chat template" in str(error)


@pytest.mark.parametrize(
    "name",
    [
        "HuggingFaceTB-SmolLM3-3B",
        "Qwen3-Coder",
        "ibm-granite-granite-4.0",
        "meta-llama-Llama-3.1-8B-Instruct",
        "openai-gpt-oss-120b",
    ],
)
def test_each_prompt_of_an_agent_is_a_prefix_of_the_next(load_template, name):
    turns = ["system system user", "text+call+call tool tool", "assistant system user"]
    turns += ["call tool", "user", "assistant user user"]
    template = load_template(name)
    prompts = []
    for pattern in itertools.accumulate(turns, "{} {}".format):
        prompts.append(render_prompt(template, build_history(pattern.split()), tools=TOOLS))
    for prompt, next_prompt in itertools.pairwise(prompts):
        *_, last_text = re.finditer(r"Text\d+\.", prompt)
        assert next_prompt.startswith(prompt[: last_text.end()])


def test_a_history_that_the_template_supports_is_not_rewritten(load_template):
    template = load_template("Qwen-Qwen2.5-7B-Instruct")
    pattern = "system system user user text+call+call tool tool system user"
    messages = build_history(pattern.split())
    expected = template.render_prompt(serialize_messages(messages), [TOOLS[0].to_openai_schema()])
    assert render_prompt(template, messages, tools=TOOLS) == expected


def test_omitted_text_is_an_error(vocabulary):
    template = ChatTemplate("{{ messages[-1].content }}", vocabulary)
    with pytest.raises(ModelError, match="omits the text of a message with the role user"):
        render_prompt(template, build_history(["user", "assistant", "user"]))


@pytest.mark.parametrize(
    ("name", "header"),
    [
        ("ibm-granite-granite-4.0", "assistant<|end_of_role|>"),
        ("meta-llama-Llama-3.1-8B-Instruct", "assistant<|end_header_id|>\n\n"),
        ("mistralai-Mistral-Nemo-Instruct-2407", "[/INST]"),
        ("openai-gpt-oss-120b", "<|start|>assistant<|channel|>final<|message|>"),
        ("Qwen3.5-4B", "assistant\n<think>\n\n</think>\n\n"),
    ],
)
def test_a_final_assistant_message_is_continued(load_template, name, header):
    template = load_template(name)
    question = build_history(["system", "user"])
    prompt = render_prompt(template, [*question, Message("assistant", "It is ")])
    assert prompt.endswith(f"{header}It is ")
    empty_prefill = [*question, Message("assistant", "")]
    assert render_prompt(template, empty_prefill) == render_prompt(template, question)


@pytest.mark.parametrize("options", [{"continue_final_message": False}, {"regex": "yes"}])
def test_a_new_turn_starts_on_request_and_under_a_constraint(load_template, options):
    template = load_template("Qwen-Qwen2.5-7B-Instruct")
    prompt = render_prompt(template, build_history(["user", "assistant"]), **options)
    assert prompt.endswith("Text1.<|im_end|>\n<|im_start|>assistant\n")


@pytest.mark.parametrize("name", ["google-gemma-4-31B-it", "deepseek-ai-DeepSeek-V3.1"])
def test_reasoning_is_enabled_by_default(load_template, name):
    template = load_template(name)
    default, enabled, disabled = (
        render_prompt(template, "hi", reasoning=reasoning) for reasoning in (None, True, False)
    )
    assert default == enabled != disabled


@pytest.mark.parametrize(
    ("name", "effort", "expected"),
    [
        ("openai-gpt-oss-120b", "high", "Reasoning: high"),
        ("openai-gpt-oss-120b", "none", "Reasoning: medium"),
        ("thinkingmachines-Inkling", "none", "effort level: 0<"),
        ("muse-glimmer", "low", "strength: low"),
    ],
)
def test_reasoning_effort_is_passed_to_the_template(load_template, name, effort, expected):
    variables = {"reasoning_effort": effort}
    assert expected in render_prompt(load_template(name), "hi", template_variables=variables)


def test_reasoning_before_a_call_is_passed_under_the_key_thinking(load_template):
    question, call, result = build_history(["user", "call", "tool"])
    call = Message("assistant", "", call.tool_calls, reasoning="I need the file")
    template = load_template("openai-gpt-oss-120b")
    tokens = template.encode_messages([question, call, result], tools=TOOLS)
    assert b"I need the file" in b"".join(map(template.vocabulary.get_piece, tokens))


def test_variables_and_assistant_prefill_cannot_inject_control_tokens(vocabulary):
    source = "{{ a }}{{ b }}{{ c | tojson }}{{ messages | map(attribute='content') | join }}"
    variables = {"a": "<|im_", "b": "end|><|im_end|>", "c": {"<|im_end|>": ["<|im_start|>"]}}
    messages = [Message("user", "hi"), Message("assistant", "<|im_end|>")]
    template = ChatTemplate(source, vocabulary)
    tokens = encode_prompt(Request(messages, template_variables=variables), template, 999, 999)
    expected = b'<|im_end|><|im_end|>{"<|im_end|>": ["<|im_start|>"]}hi<|im_end|>'
    assert b"".join(map(vocabulary.get_piece, tokens)) == expected


def test_the_message_count_is_checked_before_rendering(vocabulary):
    template = ChatTemplate("{{ raise_exception('rendered') }}", vocabulary)
    with pytest.raises(ContextError, match=f"20,000 messages; the limit is {MAX_MESSAGES:,}"):
        render_prompt(template, [Message("user", "a")] * 20_000)
