import numpy as np
import pytest
from rich.cells import cell_len

from localspec.chat.conversation import TokenInfo
from localspec.chat.widgets import markdown, tokens
from localspec.chat.widgets.palette import DARK, LIGHT, SOURCE_LABELS

CODE = "\n".join(f"x = {index}" if index % 5 else "" for index in range(1, 30))
ANSWER = f"""# Title

One line
and the next, with `code`.

```python
{CODE}
```

{chr(10).join(f"- item {index}" for index in range(20))}

1. First

   More of it.

2. Second

| a | b |
|---|---|
| 1 | 2 |
"""


def render_lines(text, is_streaming=False, width=40):
    return [
        line.text.rstrip()
        for line in markdown.render_markdown(text, width, DARK, is_streaming=is_streaming)
    ]


def build_tokens(*texts):
    return tuple(TokenInfo(0, text, "target", False, 1.0, 1, None, None) for text in texts)


def test_streaming_and_finished_answers_render_identically():
    lines = render_lines(ANSWER)
    assert lines[:6] == ["Title", "", "One line", "and the next, with code.", "", " x = 1"]
    assert [line.strip() for line in lines[5:34]] == CODE.split("\n")
    assert render_lines(ANSWER, is_streaming=True) == lines
    assert markdown.find_last_code_block(ANSWER) == CODE + "\n"


def test_appending_text_renders_only_the_last_fragment():
    render_lines(text := f"{ANSWER}\n```python\n{CODE}", is_streaming=True)
    miss_count = markdown.render_fragment.cache_info().misses
    render_lines(text + "0", is_streaming=True)
    assert markdown.render_fragment.cache_info().misses == miss_count + 1


def test_emphasis_delimiters_are_not_displayed():
    assert render_lines("a **b** and *c*") == ["a b and c"]


def test_code_is_highlighted():
    (line,) = markdown.render_markdown(
        "```python\ndef f(): return 1\n```", 40, LIGHT, is_streaming=False
    )
    assert len({segment.style.color for segment in line}) > 2


@pytest.mark.parametrize(
    "text",
    [
        "[/path] [red]x[/]",
        "<div>x</div>",
        "[name]: value",
        "漢字 🙂 :smile:",
        "&#27; &amp;",
        "2*3*4 and __init__",
        "<a:%1B%5B2J>",
        r"\(a\) C:\_x",
    ],
)
def test_ambiguous_markup_is_rendered_literally(text):
    assert render_lines(text) == [text]


def test_text_that_rendering_would_drop_falls_back_to_its_source():
    for text in (
        "| a | b |\n|-|-|\n| `x || y` | or |",
        "> " * 19 + "z",
        "| a | b |\n|-|-|\n| 1 | 2 | 3 |",
        "def f(x):\n    return x",
    ):
        assert render_lines(text) == text.split("\n")


def test_escape_sequences_and_links_are_rendered_as_text():
    assert render_lines("\x1b]0;x\x07 \x9b2J") == ["\\x1b]0;x\\x07 \\x9b2J"]
    assert render_lines("[here](http://a.example)") == ["here (http://a.example)"]


@pytest.mark.parametrize("seed", range(10))
def test_random_text_fits_the_width_and_every_token_is_selectable(seed):
    rng = np.random.default_rng(seed)
    fragments = [
        "a",
        " word",
        "\n",
        "\n\n",
        "漢",
        "🙂",
        "",
        "\t",
        "x" * 30,
        "```",
        "- ",
        "|",
        "\x1b",
        "> ",
    ]
    answer = build_tokens(*rng.choice(fragments, 150).tolist())
    width = int(rng.integers(10, 60))
    for is_streaming in (False, True):
        assert (
            max(
                map(
                    cell_len,
                    render_lines("".join(token.text for token in answer), is_streaming, width),
                )
            )
            <= width
        )
    lines = tokens.wrap_tokens(answer, width, selected_index := int(rng.integers(150)))
    assert max(sum(cell_len(part) for _, part in line) for line in lines) <= width
    assert {tokens.find_token_index(line, x) for line in lines for x in range(width)} == set(
        range(150)
    )
    assert selected_index in dict(lines[tokens.find_line_index(answer, width, selected_index)])


def test_source_styles_differ_without_colour():
    assert len(
        {str(DARK.get_source_style(source).without_color) for source in SOURCE_LABELS}
    ) == len(SOURCE_LABELS)
