"""Tokenization with the vocabularies, chat templates and expected tokens in llama.cpp's sources."""

import re
from contextlib import ExitStack
from dataclasses import replace
from functools import cache

import pytest

import tiny
from localspec import Engine, Message, Request, Sampling, Setup
from localspec.prompting.detokenizer import Detokenizer
from localspec.prompting.output_format import OutputFormat
from localspec.prompting.template import ChatTemplate, load_chat_template
from localspec.prompting.turns import serialize_messages

pytestmark = pytest.mark.hub

VOCABULARIES = [
    *("command-r", "deepseek-coder", "deepseek-llm", "falcon", "gemma-4", "gpt-2", "llama-bpe"),
    *("llama-spm", "mpt", "phi-3", "qwen2", "qwen35", "refact", "starcoder"),
]
VOCABULARY_BY_TEMPLATE = {
    "meta-llama-Llama-3.1-8B-Instruct": "llama-bpe",
    "Qwen-Qwen2.5-7B-Instruct": "qwen2",
    "Qwen3.5-4B": "qwen35",
    "google-gemma-4-31B-it": "gemma-4",
    "microsoft-Phi-3.5-mini-instruct": "phi-3",
    "mistralai-Mistral-Nemo-Instruct-2407": "llama-spm",
}
CASE_SEPARATOR = "\n__ggml_vocab_test__\n"
NON_CHAT_TEMPLATES = "tts|translate"
CHAT = [Message("user", "First naïve"), Message("assistant", "Second 🙂"), Message("user", "Third")]


@pytest.fixture(scope="module")
def load_vocabulary(llama_cpp_files):
    with ExitStack() as stack:

        @cache
        def load_cached(name):
            path = llama_cpp_files / f"ggml-vocab-{name}.gguf"
            return stack.enter_context(load_chat_template(path)).vocabulary

        yield load_cached


@pytest.mark.parametrize("name", VOCABULARIES)
def test_tokens_match_llama_cpp_and_detokenize_to_the_input(load_vocabulary, llama_cpp_files, name):
    texts, lines = (
        (llama_cpp_files / f"ggml-vocab-{name}.gguf.{kind}").read_bytes().decode()
        for kind in ("inp", "out")
    )
    vocabulary = load_vocabulary(name)
    prefix = " " if name in ("llama-spm", "phi-3") else ""  # SentencePiece's dummy prefix
    cases = zip(
        texts.removesuffix(CASE_SEPARATOR).split(CASE_SEPARATOR), lines.splitlines(), strict=True
    )
    for text, line in cases:
        tokens = vocabulary.encode_text(text, parse_special=False)
        detokenizer = Detokenizer((), None)
        assert tokens == list(map(int, line.split()))
        parts = [detokenizer.add_bytes(vocabulary.get_piece(token))[0] for token in tokens]
        assert "".join(parts) == (text and prefix + text)


@pytest.mark.parametrize("family", VOCABULARY_BY_TEMPLATE)
def test_a_chat_prompt_matches_llama_cpp_and_has_at_most_one_bos(
    load_vocabulary, llama_cpp_file, family
):
    vocabulary = load_vocabulary(VOCABULARY_BY_TEMPLATE[family])
    template = ChatTemplate(llama_cpp_file(f"{family}.jinja"), vocabulary)
    tokens = template.encode_messages(CHAT)
    text = template.render_prompt(serialize_messages(CHAT))
    assert tokens == vocabulary.prepend_bos(vocabulary.encode_text(text, parse_special=True))
    assert (tokens[0] == vocabulary.bos) == bool(
        vocabulary.prepend_bos([]) or template.contains_text("bos_token")
    )
    assert vocabulary.bos not in tokens[1:]

    def filter_controls(tokens):
        return [
            token
            for token in tokens
            if not vocabulary.get_piece(token) or token in vocabulary.stop_tokens
        ]

    names = " ".join(map(vocabulary.get_token_text, filter_controls(range(vocabulary.size))[:300]))
    injected_tokens = template.encode_messages([*CHAT[:2], Message("user", names)])
    assert filter_controls(injected_tokens) == filter_controls(tokens)


def test_every_chat_template_renders_the_messages_in_order(load_vocabulary, llama_cpp_files):
    vocabulary = load_vocabulary("gpt-2")
    chat = [Message("system", "Be brief"), *CHAT]
    files = [
        file
        for file in llama_cpp_files.glob("*.jinja")
        if not re.search(NON_CHAT_TEMPLATES, file.name)
    ]
    assert len(files) > 60
    for file in files:
        tokens = ChatTemplate(file.read_text(encoding="utf-8"), vocabulary).encode_messages(chat)
        text = b"".join(map(vocabulary.get_piece, tokens)).decode()
        offsets = [text.rindex(message.content) for message in chat]
        assert offsets[1] < offsets[2] < offsets[3], file.name


@pytest.mark.parametrize(
    ("family", "output", "expected_reasoning"),
    [
        ("Qwen-Qwen3-0.6B", "<think>\nhmm</think>\n\nyes", "hmm"),
        ("Qwen3.5-4B", "hmm</think>\n\nyes", "hmm"),
        ("google-gemma-4-31B-it", "<|channel>thought\nhmm<channel|>yes", "hmm"),
        ("ByteDance-Seed-OSS", "<seed:think>hmm</seed:think>yes", "hmm"),
        ("openai-gpt-oss-120b", "<|channel|>final<|message|>yes", ""),
        (
            "openai-gpt-oss-120b",
            "<|channel|>analysis<|message|>hmm<|end|><|start|>assistant<|channel|>other<|message|>yes",
            "hmm",
        ),
        (
            "openai-gpt-oss-120b",
            "<|channel|>analysis<|message|>hmm<|end|><|start|>assistant<|channel|>final<|message|>yes",
            "hmm",
        ),
    ],
)
def test_reasoning_is_separated_from_the_text(
    load_vocabulary, llama_cpp_file, family, output, expected_reasoning
):
    vocabulary = load_vocabulary("gemma-4" if "gemma" in family else "qwen35")
    template = ChatTemplate(llama_cpp_file(f"{family}.jinja"), vocabulary)
    output_format = OutputFormat(
        Request("hi"), template, template.encode_messages(CHAT, reasoning=True)
    )
    detokenizer = Detokenizer((), output_format.prompt_end)
    parts = [
        detokenizer.add_bytes(output_format.token_decoder.get_piece(token))
        for token in vocabulary.encode_text(output, parse_special=True)
    ]
    assert tuple(map("".join, zip(*parts, strict=True))) == ("yes", expected_reasoning)


def test_constrained_output_may_start_with_a_channel_header(tiny_model, llama_cpp_file):
    script = b"<|channel|>", b"final", b"<|message|>", b"yes"
    path = tiny_model(
        script=script, template=llama_cpp_file("openai-gpt-oss-120b.jinja") + "{{ '\\n' }}"
    )
    with Engine(Setup(path)) as engine:
        result = engine.generate(Request("hi", sampling=Sampling(temp=0), regex="yes|no"))
    assert (result.text, len(result.tokens)) == ("yes", 5)


def test_a_sentencepiece_model_streams_and_matches_a_regex(kernels, llama_cpp_files, tmp_path):
    path = tiny.write_model(
        tmp_path / "spm.gguf", vocabulary=llama_cpp_files / "ggml-vocab-phi-3.gguf"
    )
    with Engine(Setup(path, path, gpu_layers=0)) as engine:
        for pattern in (r"[a-z]{3} [é🙂日]{4}\n ok", None):
            request = Request("hi", 60, Sampling(temp=0), "top-k:1", regex=pattern)
            *pieces, result = engine.stream(request)
            assert result.tokens == engine.generate(replace(request, max_draft=0)).tokens
            assert "".join(piece.text for piece in pieces) == result.text
            assert re.fullmatch(pattern or "(?s:.+)", result.text)
