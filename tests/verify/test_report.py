"""A verification in format 1, which must always load."""

import json
from pathlib import Path

SAVED = Path(__file__).parent / "format-1"


def test_format_1_round_trips(cli):
    saved = json.loads((SAVED / "results.json").read_text())
    assert json.loads(cli("report", SAVED, "--json").stdout) == saved


def test_markdown_escapes_endpoint_text(cli, refused, tmp_path):
    saved = json.loads((SAVED / "results.json").read_text())
    saved["requests"][0] |= {"model": "<img src=x>", "causes": {"[a](b)\n# c": 1}}
    (tmp_path / "results.json").write_text(json.dumps(saved))
    page = cli("report", tmp_path, "--format", "markdown").stdout
    assert r"\<img src=x\>" in page
    assert r"\[a\](b) # c" in page
    assert "choose table" in refused(2, "report", tmp_path, "--format", "csv")
