"""Reports and recommendations, from a comparison in format 1, which must always load."""

import csv
import io
import json
import shlex
import shutil
from dataclasses import replace
from html.parser import HTMLParser
from pathlib import Path

import pytest

from localspec.compare.recommendation import RecommendationLimits, add_recommendation
from localspec.compare.report import render_comparison
from localspec.compare.results import Comparison
from localspec.compare.storage import load_comparison, load_samples
from localspec.evaluation.output_directory import OutputDirectory
from localspec.evaluation.serialization import parse_results, to_json_value
from localspec.evaluation.statistics import Estimate
from localspec.evaluation.tables import format_estimate

SAVED = Path(__file__).parent / "format-1"
INJECTION_TEXT = "=1+1</script></template><img src=x onerror=alert(1)> [red]|`x`\x1b[2J"


@pytest.fixture
def comparison():
    return load_comparison(OutputDirectory(SAVED))


def replace_metrics(comparison, *metrics):
    """Each of `metrics` is (quant, accept, KLD, tokens per second, GiB, tied row indexes)."""
    rows = []
    for quant, accept, kld, tps, memory, ties in metrics:
        row = next(row for row in comparison.rows if (row.quant, row.accept) == (quant, accept))
        speed = replace(row.speed, tps=Estimate(tps), speedup=Estimate(2, (1.5, 2.5)), ties=ties)
        quality = replace(row.quality, kld_mean=Estimate(kld))
        difference = replace(row.answers.against_exact, added_loss=Estimate(0.2 * row.lossy))
        answers = replace(row.answers, against_exact=difference)
        rows.append(
            replace(row, speed=speed, quality=quality, answers=answers, memory=memory << 30)
        )
    return replace(comparison, rows=rows)


def test_format_1_round_trips(comparison):
    saved = json.loads((SAVED / "results.json").read_text())
    assert to_json_value(comparison) == saved | {"tools": []}
    lines = (SAVED / "samples.jsonl").read_text().splitlines()
    assert to_json_value(load_samples(OutputDirectory(SAVED))) == list(map(json.loads, lines))


@pytest.mark.parametrize(
    ("limits", "row"),
    [
        (RecommendationLimits(), 0),
        (RecommendationLimits(max_kld=1), 2),
        (RecommendationLimits(max_kld=0.001), None),
        (RecommendationLimits(max_memory=2 << 30), None),
        (RecommendationLimits(0.1, 2 << 30), 2),
    ],
)
def test_the_recommendation_is_the_fastest_lossless_row_within_the_limits(comparison, limits, row):
    grid = replace_metrics(
        comparison,
        ("Q8_0", "exact", 0.002, 40, 3, []),
        ("Q8_0", "top-k:3", 0.002, 50, 3, []),
        ("Q4_0", "exact", 0.1, 55, 2, []),
        ("Q4_0", "top-k:3", 0.1, 70, 2, []),
    )
    recommended = add_recommendation(grid, limits)
    assert recommended.recommendation.row == row
    assert [result_row.pareto for result_row in recommended.rows] == [True, False, True, True]


@pytest.mark.parametrize(("tps", "row"), [(41, 0), (60, 1)])
def test_a_close_speed_tie_selects_the_more_precise_quant(comparison, tps, row):
    rows = ("Q8_0", "exact", 0.002, 40, 3, [1]), ("Q4_0", "exact", 0.01, tps, 2, [0])
    recommendation = add_recommendation(
        replace_metrics(comparison, *rows), RecommendationLimits()
    ).recommendation
    assert (recommendation.row, "ties" in recommendation.reason) == (row, row == 0)


def test_a_row_with_slower_speculation_is_ranked_by_its_plain_rate(comparison):
    rows = ("Q8_0", "exact", 0.002, 30, 3, []), ("Q4_0", "exact", 0.01, 40, 2, [])
    slowed, other = replace_metrics(comparison, *rows).rows
    speed = replace(slowed.speed, plain_tps=Estimate(50), speedup=Estimate(0.6, (0.5, 0.7)))
    recommended = add_recommendation(
        replace(comparison, rows=[replace(slowed, speed=speed), other]), RecommendationLimits()
    )
    assert (recommended.recommendation.row, [row.pareto for row in recommended.rows]) == (
        0,
        [True, False],
    )


@pytest.mark.parametrize(("speedup", "is_plain"), [((0.7, 0.9), True), ((0.7, 1.1), False)])
def test_plain_is_recommended_only_for_a_significant_slowdown(comparison, speedup, is_plain):
    row = comparison.rows[0]
    row = replace(row, speed=replace(row.speed, speedup=Estimate(0.8, speedup), ties=[]))
    recommended = add_recommendation(replace(comparison, rows=[row]), RecommendationLimits())
    localspec_command, llama_server_command = map(
        shlex.split, (recommended.recommendation.localspec, recommended.recommendation.llama_server)
    )
    assert (
        "--plain" in localspec_command,
        "-md" in localspec_command,
        "-md" in llama_server_command,
    ) == (is_plain, not is_plain, not is_plain)
    assert ("0.80 tie" in render_comparison("table", recommended, list)) is not is_plain


@pytest.fixture
def injected_comparison(comparison):
    """The same text as a prompt, an answer, a quant's name and a path."""
    text = json.dumps(to_json_value(comparison)).replace("Q8_0", json.dumps(INJECTION_TEXT)[1:-1])
    changes = {
        "text": INJECTION_TEXT,
        "pieces": [INJECTION_TEXT] * 2,
        "relaxed": [1],
        "expected": [INJECTION_TEXT],
    }
    sample = replace(
        load_samples(OutputDirectory(SAVED))[0], **changes, messages=[{"content": INJECTION_TEXT}]
    )
    return add_recommendation(parse_results(text, Comparison, 1), RecommendationLimits()), lambda: [
        sample
    ]


def test_html_escapes_user_text(injected_comparison):
    class TagCollector(HTMLParser):
        def handle_starttag(self, tag, attributes):
            tags.append(tag)
            assert not {"src", "href", "onerror"} & dict(attributes).keys()

        def handle_data(self, data):
            texts.append((tags[-1] if tags else "", data))

    tags = []
    texts = []
    TagCollector().feed(render_comparison("html", *injected_comparison))
    assert ("mark", INJECTION_TEXT) in texts
    plots = [json.loads(data) for tag, data in texts if tag == "script" and data.startswith('{"')]
    assert len(plots) == tags.count("figure") == tags.count("script") - 2 == 6
    assert "<img" not in json.dumps(plots)


@pytest.mark.parametrize("format", ["csv", "samples"])
def test_csv_escapes_formulas(injected_comparison, format):
    cells = [
        cell
        for row in csv.reader(io.StringIO(render_comparison(format, *injected_comparison)))
        for cell in row
    ]
    assert f"'{INJECTION_TEXT}" in cells
    assert not [cell for cell in cells if cell.startswith("=")]


def test_markdown_and_commands_escape_user_text(injected_comparison):
    lines = render_comparison("markdown", *injected_comparison).splitlines()
    assert not [line for line in lines if "<img" in line.replace("\\<", "") and line[:4] != "    "]
    printed = (
        render_comparison("table", *injected_comparison).rpartition("\n\n")[2].replace("\\\n", "")
    )
    assert shlex.split(printed)[2] == injected_comparison[0].quants[INJECTION_TEXT].path


def test_tables_fit_80_columns_with_long_names(injected_comparison):
    comparison, samples = injected_comparison
    lines = render_comparison(
        "tables", replace(comparison, recommendation=None), samples
    ).splitlines()
    assert max(map(len, lines)) <= 80
    assert format_estimate(comparison.rows[0].speed.tps, 1) in " ".join(lines).split()


def test_report_exports_and_applies_new_limits(cli, refused, tmp_path):
    shutil.copytree(SAVED, saved := tmp_path / "saved")
    for name, start in (("a.md", "# A comp"), ("a.CSV", "quant,draft"), ("a.html", "<!doctype")):
        assert cli("report", saved, "-o", tmp_path / name).returncode == 0
        assert (tmp_path / name).read_text(encoding="utf-8").startswith(start)
    (tmp_path / "link.md").symlink_to(tmp_path / "a.html")
    assert cli("report", saved, "-o", tmp_path / "link.md").returncode == 0
    assert (tmp_path / "a.html").read_bytes() == (tmp_path / "a.md").read_bytes()
    assert "can't write" in refused(1, "report", saved, "--format", "csv", "-o", tmp_path)
    assert "There is no row" in cli("report", saved, "--max-memory", "1MB").stdout
    assert cli("report", saved, "--fail-above-kld", 0.001).returncode == 1
    assert "comparison itself" in refused(2, "report", saved, "-o", saved / "results.json")
    assert (saved / "results.json").read_bytes() == (SAVED / "results.json").read_bytes()


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        (None, "No such file"),
        ("{", "can't read"),
        ('{"format": 2}', "format is 2"),
        ('{"format": 1}', "damaged"),
    ],
)
def test_report_names_the_cause_of_unreadable_results(refused, tmp_path, text, cause):
    if text:
        (tmp_path / "results.json").write_text(text)
    assert cause in refused(1, "report", tmp_path)


def test_memory_sizes_are_parsed_with_units(cli):
    def parse_size(text):
        process = cli("report", SAVED, "--json", "--max-memory", text)
        return json.loads(process.stdout)["recommendation"]["max_memory"]

    sizes = {"4": 4 << 30, "1.5g": 3 << 29, "512 MiB": 1 << 29, "2GB": 2 * 10**9, "5000B": 5000}
    assert {text: parse_size(text) for text in sizes} == sizes
