import random

import pytest

from localspec.prompting.detokenizer import Detokenizer


def detokenize_in_chunks(text, seed, stop_strings=(), prompt_end="assistant"):
    """Detokenize the bytes of `text` in chunks of random size, and join the output."""
    rng = random.Random(seed)
    data = text.encode()
    outputs = []
    detokenizer = Detokenizer(stop_strings, prompt_end)
    while data and not detokenizer.stopped:
        size = rng.randint(0, 4)
        outputs.append(detokenizer.add_bytes(data[:size]))
        data = data[size:]
    if not detokenizer.stopped:
        outputs.append(detokenizer.add_bytes(b"", last=True))
    content, reasoning = map("".join, zip(*outputs, strict=True))
    return content, reasoning, detokenizer.stopped


@pytest.mark.parametrize("seed", range(200))
def test_output_has_complete_characters_and_ends_before_a_stop_string(seed):
    rng = random.Random(seed)
    text, stop = ("".join(rng.choices("ab é日🙂\n", k=count)) for count in (40, rng.randint(1, 3)))
    assert detokenize_in_chunks(text, seed, [stop]) == (text.partition(stop)[0], "", stop in text)


def test_the_earliest_stop_string_ends_the_output():
    assert detokenize_in_chunks("one two three", 0, ["three", "tw"])[0] == "one "


def test_truncated_utf8_becomes_a_replacement_character():
    detokenizer = Detokenizer([], None)
    assert detokenizer.add_bytes("a日".encode()[:-1]) == ("a", "")
    assert detokenizer.add_bytes(b"", last=True) == ("\ufffd", "")


@pytest.mark.parametrize("seed", range(10))
@pytest.mark.parametrize(
    ("text", "options", "expected"),
    [
        ("\n<think>\nhm. x</think>\n\nYes. x no", {}, ("Yes. ", "hm. x", True)),
        ("hm</think> Yes", {"prompt_end": "<think>\n"}, ("Yes", "hm", False)),
        ("<think>unfinished</th", {}, ("", "unfinished</th", False)),
        ("<|channel>thought\nhm<channel|>Yes", {}, ("Yes", "hm", False)),
        ("[THINK]a</think>[/THINK]b", {}, ("b", "a</think>", False)),
        (" <thin", {}, (" <thin", "", False)),
        ("Write <think>a</think>", {}, ("Write <think>a</think>", "", False)),
        ("Here are my reasoning steps: a", {}, ("Here are my reasoning steps: a", "", False)),
        (
            "a[BEGIN FINAL RESPONSE]b[END FINAL RESPONSE]",
            {"prompt_end": "Here are my reasoning steps:\n"},
            ("b", "a", False),
        ),
        (
            "<|channel|>analysis<|message|>a<|end|><|start|>assistant"
            "<|channel|>commentary<|message|>b<|end|><|start|>assistant"
            "<|channel|>analysis<|message|>c<|end|><|start|>assistant"
            "<|channel|>final <|constrain|>json<|message|>d",
            {},
            ("bd", "ac", False),
        ),
        (
            "<|channel|> analysis<|message|> a<|end|><|start|> assistant"
            "<|channel|> final<|message|> b",
            {},
            ("b", "a", False),
        ),
        ("<think>a</think>", {"prompt_end": None}, ("<think>a</think>", "", False)),
    ],
)
def test_reasoning_is_separated_from_content(text, options, expected, seed):
    assert detokenize_in_chunks(text, seed, ["x"], **options) == expected
