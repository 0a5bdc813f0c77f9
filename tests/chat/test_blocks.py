import random

import pytest
from markdown_it import MarkdownIt

from localspec.chat.blocks import close_block
from localspec.chat.conversation import Attachment, Chat, Turn


@pytest.mark.parametrize(
    ("text", "suffix"),
    [
        ("Here:\n```py\nx = 1", "\n```"),
        ("````\n```\n", "````"),
        ("~~~\nx\n```", "\n~~~"),
        ("```\nx\n``", "\n```"),
        ("1. Run:\n   ```sh\n   ls", "\n   ```"),
        ("> - ```\n>   x", "\n>   ```"),
        ("<!-- note", "\n-->"),
        ("<script>\nx", "\n</script>"),
        ("```\nx\n```", ""),
        ("Use ``` for code", ""),
        ("    ```", ""),
        ("<!-- note -->", ""),
        ("<div>", ""),
        ("", ""),
    ],
)
def test_only_an_open_block_is_closed(text, suffix):
    assert close_block(text) == text + suffix


def test_later_headings_are_never_parsed_as_block_content():
    generator = random.Random(0)
    parser = MarkdownIt()
    fragments = ["```", "````", "~~~", "py", "\n", "\n\n", "\r", "  ", "\t", "> ", "- ", "1. ", "x"]
    fragments += ["<!--", "-->", "<pre>", "<?", "<![CDATA[", "<!A", "<div>"]

    def make_text():
        return "".join(generator.choices(fragments, k=generator.randrange(1, 9)))

    for _ in range(500):
        turn = Turn("user", make_text(), (Attachment("a", make_text()),), make_text())
        markdown = Chat(make_text(), (turn, turn)).to_markdown()
        assert parser.render(markdown).count("<h2>You</h2>") == 2, markdown
