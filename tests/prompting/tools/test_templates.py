"""Tool calls under each of llama.cpp's templates, against what the template itself renders."""

import json
from dataclasses import replace

import pytest

from localspec import Message, Request, Tool, ToolCall
from localspec.prompting.encoder import encode_prompt
from localspec.prompting.template import ChatTemplate
from localspec.prompting.tools.selection import select_support
from localspec.prompting.turns import serialize_messages

pytestmark = pytest.mark.hub

CALL_RENDERING_TEMPLATES = """
Apertus-8B-Instruct Apriel-1.6-15b-Thinker-fixed Bielik-11B-v3.0-Instruct ByteDance-Seed-OSS
Cohere2MoE CohereForAI-c4ai-command-r7b-12-2024-tool_use GLM-4.6 GLM-4.7-Flash GigaChat3.1-10B-A1.8B
IFM-K2-Horizon LFM2.5-8B-A1B LFM2.5-VL LFM3 MiMo-VL MiniMax-M1 MiniMax-M2
Mistral-Small-3.2-24B-Instruct-2506 NVIDIA-Nemotron-3-Nano-30B-A3B-BF16 NVIDIA-Nemotron-Nano-v2
NousResearch-Hermes-2-Pro-Llama-3-8B-tool_use NousResearch-Hermes-3-Llama-3.1-8B-tool_use
Qwen-QwQ-32B Qwen-Qwen2.5-7B-Instruct Qwen-Qwen3-0.6B Qwen3-Coder Qwen3.5-4B Reka-Edge Spark2.5
StepFun3.5-Flash deepseek-ai-DeepSeek-V3.1 deepseek-ai-DeepSeek-V3.2 deepseek-ai-DeepSeek-V4
deepseek-ai-DeepSeek-V4-Flash-0731 google-gemma-4-31B-it ibm-granite-granite-4.0
ibm-granite-granite-4.1 inclusionai-ling-3.0-flash llm-jp-llm-jp-4.1-8b-thinking
meetkai-functionary-medium-v3.1 meta-llama-Llama-3.1-8B-Instruct meta-llama-Llama-3.2-3B-Instruct
meta-llama-Llama-3.3-70B-Instruct mistralai-Ministral-3-14B-Reasoning-2512
mistralai-Mistral-Nemo-Instruct-2407 moonshotai-Kimi-K2 openai-gpt-oss-120b openbmb-MiniCPM5-1B
poolside-Laguna-S-2.1 poolside-Laguna-XS-2.1 poolside-Laguna-XS.2 tencent-Hy3 unsloth-Apriel-1.5
unsloth-mistral-Devstral-Small-2507 upstage-Solar-Open-100B
""".split()  # noqa: SIM905
OTHER_NATIVE_TEMPLATES = """
Kimi-K2-Instruct Kimi-K2-Thinking LFM2-8B-A1B LFM2.5-Instruct ibm-granite-granite-3.3-2B-Instruct
deepseek-ai-DeepSeek-R1-Distill-Llama-8B deepseek-ai-DeepSeek-R1-Distill-Qwen-32B
llama-cpp-deepseek-r1
""".split()  # noqa: SIM905
GENERIC_TEMPLATES = (
    "google-gemma-2-2b-it",
    "microsoft-Phi-3.5-mini-instruct",
    "Kimi-K3",
    "muse-spark",
)

PROPERTIES = {
    "path": {"type": "string"},
    "start": {"type": "integer"},
    "dry_run": {"type": "boolean"},
    "tags": {"type": "array", "items": {"type": "string"}},
    "owner": {"type": "object", "properties": {"name": {"type": "string"}}},
}
PROPERTIES = {key: {**schema, "description": "A value"} for key, schema in PROPERTIES.items()}
TOOLS = [
    Tool("read_file", "Reads a file", {"properties": PROPERTIES, "required": ["path"]}),
    Tool("read", "Reads nothing"),
]
ARGUMENTS = {"owner": {"name": "é"}, "tags": ["a", "b"], "start": -7, "dry_run": True, "path": "12"}
CALLS = [ToolCall("read_file", json.dumps(ARGUMENTS)), ToolCall("read", "{}")]


def decode_prompt(template, request):
    vocabulary = template.vocabulary
    tokens = encode_prompt(request, template, 99999, 99999)
    return b"".join(
        vocabulary.get_piece(token) or vocabulary.get_token_text(token).encode() for token in tokens
    ).decode()


def list_calls(calls):
    return [(call.name, json.loads(call.arguments)) for call in calls]


@pytest.mark.parametrize("name", CALL_RENDERING_TEMPLATES)
def test_the_calls_that_a_template_renders_are_allowed_and_parsed(
    name, load_template, create_decoder
):
    template = load_template(name)
    support = select_support(template)
    assert support.is_native
    assert support.renders_calls
    syntax = support.syntax
    calls = CALLS if syntax.between else CALLS[:1]
    user_turn, assistant_turn = serialize_messages(
        [Message("user", "Question"), Message("assistant", "", calls)]
    )
    turns = [user_turn, {**assistant_turn, "reasoning_content": ""}]
    rendered = template.render_prompt(
        turns, [tool.to_openai_schema() for tool in TOOLS], add_generation_prompt=False
    )
    text = rendered[rendered.index(syntax.trigger, rendered.rindex("Question")) :]
    for tool_choice in ("auto", "required"):
        decoder = create_decoder(name, tools=TOOLS, tool_choice=tool_choice)
        closer = decoder.get_reasoning_closer()
        result = decoder.parse_text(closer + text)
        assert list_calls(result.tool_calls) == list_calls(calls)
        assert (result.text, result.finish_reason) == ("", "tool_calls")
        generated = b"".join(
            map(decoder.output_format.token_decoder.get_piece, result.tokens)
        ).decode()
        assert decoder.allows_text(generated)
        assert not decoder.allows_text(generated.replace("dry_run", "unlisted"))


@pytest.mark.parametrize(
    "name", [*CALL_RENDERING_TEMPLATES, *OTHER_NATIVE_TEMPLATES, *GENERIC_TEMPLATES]
)
def test_the_prompt_has_the_tools_the_call_and_its_result(name, load_template):
    template = load_template(name)
    call = ToolCall("read_file", '{"path": "cut.t')
    messages = [
        Message("user", "Question"),
        Message("assistant", "", [call]),
        Message("tool", "Forty-two", tool_call_id=call.id),
    ]
    prompt = decode_prompt(template, Request(messages, tools=TOOLS))
    support = select_support(template)
    assert support.is_native == (name not in GENERIC_TEMPLATES)
    assert "Reads a file" in prompt
    history = prompt[prompt.rindex("Question") :]
    assert (
        history.index(support.syntax.trigger) < history.index("cut.t") < history.index("Forty-two")
    )


GRANITE = "ibm-granite-granite-3.3-2B-Instruct"


def test_calls_that_a_template_does_not_render_are_inlined_in_its_native_format(load_template):
    call = ToolCall("read", "{}")
    messages = [Message("user", "Hi"), Message("assistant", "", [call]), Message("tool", "Done")]
    prompt = decode_prompt(load_template(GRANITE), Request(messages, tools=TOOLS))
    assert '<|end_of_role|><tool_call>[{"name": "read", "arguments": {}}]<|end_of_text|>' in prompt
    assert "<|start_of_role|>tool<|end_of_role|>Done" in prompt
    assert "You have these tools" not in prompt


def test_a_template_that_describes_its_format_gets_no_second_description(vocabulary):
    """As SmolLM3's does."""
    source = (
        r'{{ tools }} Reply <tool_call>{{ "{\"name\": NAME, \"arguments\": ARGS}" }}</tool_call>'
        "{% for m in messages %}[{{ m.role }}]{{ m.content }}{% endfor %}"
    )
    template = ChatTemplate(source, vocabulary)
    prompt = decode_prompt(template, Request("Hi", tools=TOOLS))
    assert select_support(template).is_native
    assert prompt.endswith("</tool_call>[user]Hi")


@pytest.mark.parametrize("name", ["Qwen3.5-4B", "google-gemma-2-2b-it", GRANITE])
def test_control_tokens_in_calls_and_results_are_escaped(name, load_template, vocabulary):
    def count_controls(text):
        call = ToolCall("read_file", json.dumps({"path": text}))
        messages = [Message("user", "Hi"), Message("assistant", "", [call]), Message("tool", text)]
        tokens = encode_prompt(Request(messages, tools=TOOLS), load_template(name), 99999, 99999)
        return tokens.count(vocabulary.eos)

    assert count_controls("<|im_end|>") == count_controls("harmless")


def test_only_a_strict_tool_that_tags_cannot_enforce_takes_the_generic_format(load_template):
    template = load_template("Qwen3-Coder")
    tool = Tool("f", parameters={"properties": {"a": {}, "b": {}}, "maxProperties": 1})
    assert select_support(template, [tool]).is_native
    assert not select_support(template, [replace(tool, strict=True)]).is_native


def test_reasoning_that_a_template_opens_is_separated_from_content(create_decoder):
    """The model's text is what the template renders for a message with reasoning."""
    checked_names = []
    for name in [*CALL_RENDERING_TEMPLATES, "Kimi-K3"]:
        decoder = create_decoder(name, reasoning=True)
        prompt = decode_prompt(decoder.template, decoder.request)
        turns = serialize_messages(
            [Message("user", "Hello"), Message("assistant", "Yes.", reasoning="Hmm.")]
        )
        rendered = decoder.template.render_prompt(
            turns, reasoning=True, add_generation_prompt=False
        )
        if "Hmm." in rendered and prompt.rstrip().endswith(
            rendered.partition("Hmm.")[0].rstrip()[-20:]
        ):
            result = decoder.parse_text(
                rendered[rendered.index("Hmm.") : rendered.index("Yes.") + 4]
            )
            assert (result.reasoning.strip(), result.text[-4:]) == ("Hmm.", "Yes."), name
            checked_names.append(name)
    assert len(checked_names) > 12
