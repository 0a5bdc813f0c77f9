"""Shareable reports contain no absolute local path."""

import json
import shlex
import shutil
from pathlib import Path

import pytest

from localspec.compare.report import render_comparison
from localspec.compare.storage import load_comparison, load_samples
from localspec.evaluation.output_directory import OutputDirectory


@pytest.mark.parametrize("format", ["html", "markdown"])
def test_a_format_1_comparison_is_redacted_too(format):
    saved = OutputDirectory(Path(__file__).parent / "format-1")
    report = render_comparison(format, load_comparison(saved), lambda: load_samples(saved))
    assert "llama-server -m SmolLM2-360M-Instruct-Q8_0.gguf -md" in report
    assert "/store/" not in report


def test_files_with_one_name_get_distinct_redacted_labels(cli, run_json, tiny_model, tmp_path):
    paths = [tmp_path / "ada's private models" / name / "Q4_0.gguf" for name in "ab"]
    for seed, path in enumerate(paths):
        path.parent.mkdir(parents=True)
        shutil.copy(tiny_model(quant="Q4_0", seed=seed), path)
    output_directory = tmp_path / "out"
    options = ("--chunks", 2, "--max-prompts", 2, "-n", 8, "--temp", 0)
    files = "--quants", paths[0], "--quants", paths[1], "--drafts", paths[1]
    results = run_json("compare", *files, *options, "--accept", "exact", "--out", output_directory)
    assert list(results["quants"]) == ["a/Q4_0.gguf", "b/Q4_0.gguf"]
    assert "lowest perplexity" in results["recommendation"]["reason"]
    assert Path(shlex.split(results["recommendation"]["localspec"])[3]) in paths
    assert cli("report", output_directory, "-o", output_directory / "report.txt").returncode == 0
    for name in ("report.html", "report.md", "report.txt", "results.csv", "samples.csv"):
        report = (output_directory / name).read_text(encoding="utf-8")
        assert "b/Q4_0.gguf" in report
        assert tmp_path.name not in report, name
        assert "private models" not in report, name


def test_a_verification_is_redacted(cli, tmp_path):
    source = Path(__file__).parents[1] / "verify" / "format-1" / "results.json"
    saved = json.loads(source.read_text()) | {"model": "/home/ada/local.gguf"}
    saved["requests"][0]["model"] = "/home/ada/served.gguf"
    (tmp_path / "results.json").write_text(json.dumps(saved))
    report = cli("report", tmp_path, "--format", "markdown").stdout
    assert ("of served.gguf at" in report, "against local.gguf" in report) == (True, True)
    assert "/home" not in report
