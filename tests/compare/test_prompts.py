import json

import pytest

from localspec import LocalspecError, Message
from localspec.compare.plan import BUILTIN_DIRECTORY
from localspec.compare.prompts import read_prompts
from localspec.evaluation.records import MAX_RECORDS

EXPECTED_PROMPTS = [
    ((Message("user", "Name a colour, any; é"),), ("red",)),
    ((Message("user", "2+2?"),), ("4",)),
]
LINES = '{"prompt": "Name a colour, any; é", "answer": "red"}\n{"prompt": "2+2?", "answer": 4}\n'
TABLE = 'prompt,answer\n"Name a colour, any; é",red\n2+2?,4\n'


@pytest.fixture
def read_prompt_file(tmp_path):
    def read_file(name, text):
        (path := tmp_path / name).write_bytes(text.encode())
        return [(prompt.messages, prompt.expected) for prompt in read_prompts(path)]

    return read_file


FILE_VARIANTS = {
    "clean": lambda text: text,
    "bom": lambda text: "\ufeff" + text,
    "crlf": lambda text: text.replace("\n", "\r\n"),
    "blank rows": lambda text: "\n" + text.replace("\n", "\n \n\n"),
    "no last newline": str.rstrip,
    "other case": lambda text: text.replace("prompt", "Prompt").replace("answer", "ANSWER"),
}


@pytest.mark.parametrize("variant", FILE_VARIANTS)
@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("a.jsonl", LINES),
        ("no-suffix", LINES),
        ("a.CSV", TABLE),
        ("a.csv", 'prompt;answer\n"Name a colour, any; é";red\n;\n2+2?;4\n'),
        ("a.csv", 'sep=,\nid, answer, prompt,\n1, red, "Name a colour, any; é",\n2, 4, 2+2?,\n'),
        ("a.tsv", "question\texpected\nName a colour, any; é\tred\n2+2?\t4\n"),
    ],
)
def test_parsing_ignores_encoding_and_layout_variants(read_prompt_file, name, text, variant):
    assert read_prompt_file(name, FILE_VARIANTS[variant](text)) == EXPECTED_PROMPTS


@pytest.mark.parametrize("variant", FILE_VARIANTS)
def test_text_has_a_prompt_on_each_line(read_prompt_file, variant):
    text = FILE_VARIANTS[variant]("Name a colour, any; é\n2+2?\n")
    assert read_prompt_file("a.txt", text) == [(messages, ()) for messages, _ in EXPECTED_PROMPTS]


def test_one_column_keeps_its_commas_and_quoted_lines(read_prompt_file):
    prompts = read_prompt_file("a.csv", 'prompt\r\nOne; two\r\n"Three,\r\nfour"\r\nFive, six\r\n')
    assert [messages[0].content for messages, _ in prompts] == [
        "One; two",
        "Three,\nfour",
        "Five, six",
    ]


@pytest.mark.parametrize(
    ("reference", "expected"),
    [
        (["Add them up.\n#### 1,200"], ("1,200",)),
        ([["oak", "an oak tree"]], ("oak", "an oak tree")),
        (["A whole sentence that could be put in many other ways."], ()),
        (["38 people"], ("38",)),
        (["The secretary is Alice."], ()),
        (["", "for the second turn"], ()),
    ],
)
def test_spec_bench_yields_its_first_turn_and_gradable_answers(
    read_prompt_file, reference, expected
):
    line = json.dumps({"question_id": 1, "turns": ["First", "Second"], "reference": reference})
    assert read_prompt_file("a.jsonl", line) == [((Message("user", "First"),), expected)]


def test_an_input_column_is_added_to_the_question(read_prompt_file):
    assert read_prompt_file("a.csv", "question,input\nAdd:,1 2\n") == [
        ((Message("user", "Add:\n\n1 2"),), ())
    ]


def test_openai_messages_end_at_the_last_user_turn(read_prompt_file):
    turns = [
        {"role": "developer", "content": "Be brief."},
        {"role": "user", "content": [{"type": "text", "text": "Capital of Peru?"}]},
        {"Role": "Assistant", "Content": "Lima"},
    ]
    messages = Message("system", "Be brief."), Message("user", "Capital of Peru?")
    assert read_prompt_file("a.jsonl", json.dumps({"messages": turns})) == [(messages, ("Lima",))]


@pytest.mark.parametrize(
    ("name", "text", "cause"),
    [
        ("a.jsonl", LINES + "\n{oops\n", "line 4: each line must be one JSON object"),
        ("a.jsonl", "[1]", "line 1: each line must be one JSON object"),
        ("a.jsonl", "[" * 100_000, "line 1: it is not JSON"),
        ("a.jsonl", LINES + '{"title": "x"}', "line 3: it has no prompt"),
        ("a.jsonl", '{"prompt": 5}', "line 1: a prompt must be text"),
        ("a.jsonl", '{"turns": []}', "line 1: turns must be a non-empty list"),
        ("a.jsonl", '{"messages": [{"role": "tool", "content": "x"}]}', "line 1: a message needs"),
        ("a.jsonl", '{"prompt": "x", "answer": {}}', "line 1: an answer must be"),
        ("a.csv", 'prompt,answer\n"two\nlines",1\n\na,b,c\n', "line 5: it has more fields"),
        ("a.csv", 'prompt,answer\nfine,1\n"never closed,2\nmore,3\n', "line 3: its quotes"),
        ("a.csv", "prompt,answer\n,1\n", "line 2: its prompt is empty"),
        ("a.csv", "name,age\nx,1\n", "line 1: the header needs a column named prompt"),
        ("a.csv", "prompt,Prompt\nx,y\n", "line 1: two columns are named prompt"),
        ("a.txt", "\n \n", "contains no prompts"),
        ("a.txt", "x\n" * (MAX_RECORDS + 1), "line 10001: it exceeds the limit"),
    ],
    ids=lambda value: value[:30],
)
def test_a_bad_line_is_reported_with_its_number(read_prompt_file, name, text, cause):
    with pytest.raises(LocalspecError, match=cause):
        read_prompt_file(name, text)


def test_most_builtin_prompts_have_expected_answers():
    suite = read_prompts(BUILTIN_DIRECTORY / "prompts.jsonl")
    assert len(suite) > sum(bool(prompt.expected) for prompt in suite) > len(suite) / 2


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("array.json", '[\n{"prompt": "a"},\n\n{"prompt":\n "b"}\n]'),
        ("fenced.jsonl", '```json\n{"prompt": "a"}\n\n{"prompt": "b"}\n```\n'),
        ("fenced.txt", "```\na\n\nb\n```"),
    ],
)
def test_an_array_or_a_fence_changes_neither_prompts_nor_lines(tmp_path, name, text):
    (tmp_path / name).write_text(text)
    prompts = read_prompts(tmp_path / name)
    assert [(prompt.messages[0].content, prompt.line) for prompt in prompts] == [("a", 2), ("b", 4)]
