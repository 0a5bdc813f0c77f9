"""Expected answers, from the prompt file to the grade."""

import json
import random
from decimal import Decimal

import pytest

from localspec import LocalspecError
from localspec.compare.grading import is_correct
from localspec.compare.numerals import find_last_number, parse_number
from localspec.compare.prompts import read_prompts

CITIES = ["Quito", "Lima", "Bogotá"]


@pytest.fixture
def read_prompt_file(tmp_path):
    def read_file(name, text):
        (path := tmp_path / name).write_text(text, encoding="utf-8")
        return read_prompts(path)

    return read_file


def grade_answer(prompt, text):
    return is_correct(text, prompt.expected, prompt.choices)


def build_table(delimiter, *answers):
    return f"prompt{delimiter}answer\n" + "".join(f'Q{delimiter}"{answer}"\n' for answer in answers)


def build_questions(choices, *answers):
    rows = ({"question": "Q", "choices": choices, "answer": answer} for answer in answers)
    return "\n".join(map(json.dumps, rows))


@pytest.mark.parametrize(
    ("answer", "correct", "incorrect"),
    [
        ("\N{MINUS SIGN}7", "3 - 10 = -7", "It is 7."),
        ("7-", "It is \N{MINUS SIGN}7.", "It is 7."),
        ("'-7", "-7", "7"),
        ("\uff0d\uff17", "-7", "7"),
        ("-$7.50", "You owe -$7.5", "$7.50"),
        ("2,5", "It is 2.5.", "It is 25."),
        ("2,5", "Das ist 2,50.", "2 or 5"),
        ("5", "3,4,5", "2,5"),
        ("0,125", "0.125", "125"),
        ("1.2E+04", "It is 12,000.", "It is 4."),
        ("1,2E+04", "12000", "1.2"),
        ("12000", r"$1.2 \times 10^{4}$", "12,000,000"),
        ("1e-07", "1 \N{MULTIPLICATION SIGN} 10⁻⁷", "7"),
        ("1.234,50 €", "1,234.5", "1.2345"),
        ("1\N{NO-BREAK SPACE}234", "1{,}234", "234"),
        ("12,34,567", "1 234 567", "567"),
        ("25 %", "It is 25%.", "It is 2.5%."),
    ],
)
def test_a_number_is_graded_by_its_value(read_prompt_file, answer, correct, incorrect):
    (prompt,) = read_prompt_file("a.csv", build_table(";", answer))
    assert (grade_answer(prompt, correct), grade_answer(prompt, incorrect)) == (True, False)


def test_a_number_has_one_value_in_every_notation():
    rng = random.Random(0)
    for _ in range(500):
        value = Decimal(rng.randint(-(10**10), 10**10) // 10 ** rng.randint(0, 9)) / 100
        group, mark = rng.choice([("", "."), (",", "."), ("'", "."), (".", ","), (" ", ",")])
        text = format(value, rng.choice([",.2f", ".12E"]))
        text = text.translate({ord(","): group, ord("."): mark})
        assert parse_number(text) == find_last_number(f"After 3 steps: {text}.") == value, text


@pytest.mark.parametrize(
    ("delimiter", "answers", "value"),
    [
        (",", ["1,250"], "1250"),
        (",", ["1.250"], "1.25"),
        (";", ["1,250", "2,5"], "1.25"),
        (";", ["1.250", "2,5"], "1250"),
        ("\t", ["1.250", "2.5"], "1.25"),
    ],
)
def test_the_file_determines_the_decimal_mark(read_prompt_file, delimiter, answers, value):
    assert grade_answer(read_prompt_file("a.csv", build_table(delimiter, *answers))[0], value)


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("a.csv", build_table(";", 3, "1,250"), "line 3: the answer '1,250' .* 1250 or 1.2500$"),
        ("a.csv", build_table(",", "1.250", "2,5"), "line 2: .* uses both decimal marks"),
        ("a.csv", build_table(",", "(7)"), r"line 2: the answer '\(7\)' .* write -7 or 7"),
        ("a.csv", build_table(",", "#DIV/0!"), "line 2: .* is a spreadsheet error"),
        ("a.jsonl", build_questions(CITIES, 1), "line 1: the answer '1' .* B as an index from 0"),
        ("a.jsonl", build_questions(CITIES, 0, 3, 2), "line 3: the answer '2' is ambiguous"),
        ("a.jsonl", build_questions([2, 1, 0], 0), "ambiguous: .* C as an option's text"),
        ("a.jsonl", build_questions(["B", "A"], "A"), "ambiguous: it means A as a label"),
        ("a.jsonl", build_questions(CITIES, 0, 7), "line 2: the answer '7' is not the letter"),
        ("a.jsonl", build_questions([{}, {}], 0), "line 1: choices must be a list"),
    ],
    ids=lambda value: value[-25:],
)
def test_an_ambiguous_answer_is_reported_with_its_line(read_prompt_file, name, text, message):
    with pytest.raises(LocalspecError, match=message):
        read_prompt_file(name, text)


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("a.jsonl", build_questions(CITIES, 1, 0)),
        ("a.jsonl", build_questions(CITIES, "2", "3")),
        ("a.jsonl", build_questions(CITIES, "(b)")),
        ("a.jsonl", build_questions(CITIES, "lima")),
        ("a.jsonl", build_questions(CITIES, "B. Lima")),
        ("a.jsonl", build_questions({"text": CITIES, "label": ["1", "2", "3"]}, "2")),
        ("a.csv", "question,A,B,C,D,answer\nQ,Quito,Lima,Bogotá,,B"),
        ("a.csv", "question,options,answer\nQ,Quito | Lima | Bogotá,B"),
        ("a.csv", "question,choices,answer\nQ,['Quito' 'Lima' 'Bogotá'],B"),
        ("a.csv", 'question;choices;answer\nQ;["Quito", "Lima", "Bogot\\u00e1"];B'),
        ("a.csv", 'prompt,choices,answer\n"Q\nA. Quito\nB. Lima\nC. Bogotá",Quito|Lima|Bogotá,B'),
    ],
    ids=lambda value: value[-25:],
)
def test_choices_are_shown_and_graded(read_prompt_file, name, text):
    prompt = read_prompt_file(name, text)[0]
    assert prompt.messages[-1].content == "Q\nA. Quito\nB. Lima\nC. Bogotá"
    for reply in ("B", "I think it is B. Lima, not Quito.", "It is Lima."):
        assert grade_answer(prompt, reply)
    for reply in ("A. Quito, not Lima", "Lima or Quito", "1", ""):
        assert not grade_answer(prompt, reply)


@pytest.mark.parametrize(
    ("choices", "answer", "correct", "incorrect"),
    [
        (["vitamin C", "iron", "zinc"], "A", "Vitamin C.", "C"),
        (["red", "dark red"], "B", "It is dark red.", "It is red."),
        (["12", "40"], 40, "12 + 28 = 40", "40 - 28 = 12"),
        (list("qrstuvwxyz"), "I", "The answer is I.", "I think that it is J."),
    ],
)
def test_the_text_of_a_choice_is_not_mistaken_for_another(
    read_prompt_file, choices, answer, correct, incorrect
):
    (prompt,) = read_prompt_file("a.jsonl", build_questions(choices, answer))
    assert (grade_answer(prompt, correct), grade_answer(prompt, incorrect)) == (True, False)


def test_the_nesting_limit_is_exact_and_ignores_strings(read_prompt_file):
    def build_line(depth):
        return f'{{"prompt": "\\"{"[" * 200}", "other": {"[" * depth}{"]" * depth}}}'

    assert len(read_prompt_file("a.jsonl", build_line(99))) == 1
    with pytest.raises(LocalspecError, match=r"line 1: .* the limit is 100"):
        read_prompt_file("a.jsonl", build_line(100))
