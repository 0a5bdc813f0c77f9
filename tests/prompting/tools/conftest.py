import random

import pytest

from localspec import Request
from localspec.decoding.tokens import Token
from localspec.engine.output_processor import OutputProcessor
from localspec.engine.outputs import Result
from localspec.plugin import find_grammars
from localspec.prompting.encoder import encode_prompt
from localspec.prompting.output_format import OutputFormat
from localspec.prompting.reasoning import find_reasoning_closer
from localspec.prompting.template import ChatTemplate, load_chat_template

STOP_TOKENS = (
    *("<|eot_id|>", "<|eom_id|>", "<|return|>", "<|call|>", "<|calls|>", "<|tool_response>"),
    "<｜end▁of▁sentence｜>",  # noqa: RUF001
)
CONTROL_TOKENS = (
    *("<tool_call>", "</tool_call>", "[TOOL_CALLS]", "<|tool_call|>", "<|tool_call>", '<|"|>'),
    *("<|start|>", "<|channel|>", "<|constrain|>", "<|message|>", "<|end|>", "</arg_value>"),
)


@pytest.fixture(scope="session")
def vocabulary(tiny_model):
    with load_chat_template(tiny_model(controls=(*STOP_TOKENS, *CONTROL_TOKENS))) as template:
        yield template.vocabulary


@pytest.fixture(scope="session")
def load_template(vocabulary, llama_cpp_file):
    return lambda name: ChatTemplate(llama_cpp_file(f"{name}.jinja"), vocabulary)


class ScriptedDecoder:
    """A request's grammar and parser, run on scripted tokens instead of a model's."""

    def __init__(self, template, prompt="Hello", **options):
        self.request = Request(prompt, **{"reasoning": False, **options})
        self.template = template
        self.vocabulary = template.vocabulary
        self.output_format = OutputFormat(
            self.request, template, encode_prompt(self.request, template, 99999, 99999)
        )
        self.compile_form = find_grammars().compiler(self.output_format.token_decoder)

    def get_reasoning_closer(self):
        return find_reasoning_closer(self.output_format.prompt_end or "") or ""

    def allows_text(self, text):
        """Whether the grammar allows `text` and then a stop token."""
        matcher = self.compile_form(self.output_format.build_form())
        for token in self.output_format.token_decoder.encode(text):
            if not matcher.permits(token):
                return False
            matcher.advance([token])
        return matcher.allowed()[self.vocabulary.eos]

    def parse_text(self, text, *, stop=True):
        tokens = self.output_format.token_decoder.encode(text)
        return self.parse_tokens([*tokens, self.vocabulary.eos] if stop else tokens)

    def parse_tokens(self, tokens):
        """Also checks that the streamed chunks concatenate to the result."""
        result = Result()
        processor = OutputProcessor(self.request, self.output_format, result)
        pieces = []
        for token in tokens:
            pieces.append(processor.process_token(Token(token)))
            if processor.finish_reason:
                result.finish_reason = processor.finish_reason
                break
        if remainder := processor.flush_text():
            pieces.append(remainder)
        calls = {}
        for delta in (call for piece in pieces for call in piece.calls):
            assert (delta.name is not None) == (delta.index not in calls)
            calls.setdefault(delta.index, [delta.id, delta.name, ""])[2] += delta.arguments
        assert list(calls.items()) == [
            (index, [call.id, call.name, call.arguments])
            for index, call in enumerate(result.tool_calls)
        ]
        assert "".join(delta.text for delta in pieces) == result.text
        return result

    def sample_output(self, seed):
        """A random walk through the grammar that favours the tokens that close a value."""
        rng = random.Random(seed)
        matcher = self.compile_form(self.output_format.build_form())
        weights = {'"': 20, "<": 20, "}": 20, "]": 20, ")": 20, ",": 5, "'": 20}
        weights |= dict.fromkeys(CONTROL_TOKENS, 20)

        def generate_tokens():
            for _ in range(2000):
                allowed_tokens = matcher.allowed().nonzero()[0].tolist()
                token_weights = [
                    weights.get(self.vocabulary.get_token_text(token), 1)
                    for token in allowed_tokens
                ]
                yield (token := rng.choices(allowed_tokens, token_weights)[0])
                matcher.advance([token])

        return self.parse_tokens(generate_tokens())


@pytest.fixture(scope="session")
def create_decoder(load_template):
    return lambda name, **options: ScriptedDecoder(load_template(name), **options)
