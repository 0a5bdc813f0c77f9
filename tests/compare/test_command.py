import csv
import json
import os
import shlex
import shutil
import sys
from pathlib import Path

import pytest

import localspec
import localspec_drafters
import tiny

QUICK_OPTIONS = "--chunks", 2, "--max-prompts", 2, "-n", 12, "--temp", 0


def find_estimates(value):
    if isinstance(value, dict):
        yield from ((value[key[:-3]], ci) for key, ci in value.items() if key.endswith("_ci"))
        value = list(value.values())
    for member in value if isinstance(value, list) else ():
        yield from find_estimates(member)


def test_a_full_comparison_writes_every_metric_and_file(
    run_json, cli, grid_arguments, tiny_model, tmp_path
):
    drafts = "--drafts", "none", "--max-kld", 5, "--repeats", 2
    results = run_json(*grid_arguments, *drafts, "--out", output_directory := tmp_path / "out")
    assert results == json.loads((output_directory / "results.json").read_text())
    assert (results["format"], results["complete"], results["reference"]["quant"]) == (
        1,
        True,
        "F16",
    )
    assert [
        (row["temp"], row["quant"], row["draft"], row["accept"]) for row in results["rows"]
    ] == [
        (temp, quant, draft, accept)
        for temp in (0, 1)
        for quant in ("Q8_0", "Q4_0")
        for draft in (str(tiny_model(quant="Q4_1")), "none")
        for accept in ("exact", "top-k:3")
        if (draft, accept) != ("none", "top-k:3")
    ]
    first = results["rows"][0]
    assert first["bytes"] == tiny_model().stat().st_size < first["memory"]
    assert {"perplexity_ci", "kld_mean_ci", "kld_p99_ci", "same_top_ci"} < set(first["quality"])
    assert {"plain_tps_ci", "tps_ci", "prompt_tps_ci", "acceptance_ci"} < set(first["speed"])
    assert 0 < first["quality"]["kld_mean"] < results["rows"][3]["quality"]["kld_mean_ci"][0]
    assert first["speed"]["hosts"] == list(results["machine"]["hosts"])
    assert first["speed"]["matches_plain"] or first["kernels"] != "tuned"
    assert all(ci[0] <= value <= ci[1] for value, ci in find_estimates(results) if ci)

    samples = [
        json.loads(line) for line in (output_directory / "samples.jsonl").read_text().splitlines()
    ]
    assert len(samples) == 6 * (12 + 2)
    assert [timing["decoding"] for timing in samples[-1]["timings"]] == ["plain", "exact"] * 2
    assert {path.name for path in output_directory.iterdir()} == {
        *("results.json", "samples.jsonl", "cells"),
        *("results.csv", "samples.csv", "report.md", "report.html"),
    }
    with (output_directory / "results.csv").open(newline="") as file:
        assert float(next(csv.DictReader(file))["speed.tps_low"]) == first["speed"]["tps_ci"][0]

    table = cli("report", output_directory, "--format", "tables").stdout
    assert max(len(line) for line in table.splitlines() if "/" not in line.replace("/s", "")) <= 80
    _, *command = shlex.split(results["recommendation"]["localspec"])
    assert cli(*command, "-n", 3).returncode == 0


def test_a_killed_comparison_resumes_with_the_same_quality(
    run_json, grid_arguments, start_comparison, get_quality_metrics, tmp_path, home
):
    uninterrupted = run_json(*grid_arguments, "--out", tmp_path / "whole")
    for cells in (2, 9):
        process = start_comparison(grid_arguments, output_directory := tmp_path / "killed", cells)
        process.kill()
        process.wait()
    assert run_json("report", output_directory)["complete"] is False
    saved = {path: path.stat().st_mtime_ns for path in output_directory.glob("cells/*.json")}
    assert get_quality_metrics(
        run_json(*grid_arguments, "--out", output_directory)
    ) == get_quality_metrics(uninterrupted)
    assert saved == {path: path.stat().st_mtime_ns for path in saved}
    assert not [path for path in home.iterdir() if path.is_file() and path.stat().st_size]


def test_quality_is_independent_of_timing_on_any_kernels(
    run_json, grid_arguments, get_quality_metrics, home
):
    for kernels in ("auto", "ggml"):
        options = (
            *grid_arguments,
            "--kernels",
            kernels,
            "--chunks",
            2,
            "--accept",
            "exact,rejection,typical",
        )
        quality_only = run_json(*options, "--measure", "quality")
        assert get_quality_metrics(quality_only) == get_quality_metrics(run_json(*options))
        assert (quality_only["rows"][0]["speed"], quality_only["temperature"]) == (None, [])
    assert quality_only["rows"][0]["kernels"] in ("ggml", "GPU")


def test_changed_inputs_neither_reuse_nor_overwrite_cells(run_json, tiny_model, tmp_path):
    shutil.copy(tiny_model(quant="Q4_0"), model := tmp_path / "mine.gguf")
    (text := tmp_path / "text.txt").write_text("one two three " * 200)
    output_directory = tmp_path / "out"
    all_results = []
    cells = {}

    def run_and_count_cells(*extra_options):
        options = "--reference", tiny_model(quant="F16"), "--text", text, "--measure", "text"
        all_results.append(
            run_json("compare", model, *options, "--out", output_directory, *extra_options)
        )
        assert cells == {path: path.read_bytes() for path in cells}
        cells.update((path, path.read_bytes()) for path in output_directory.glob("cells/*.json"))
        return len(cells)

    assert run_and_count_cells() == 2
    text.write_bytes(b"\xef\xbb\xbf" + text.read_bytes() + b"\r\n")
    assert run_and_count_cells() == 2
    text.write_text("four five six " * 200)
    assert run_and_count_cells() == 4
    shutil.copy(tiny_model(quant="Q4_0", seed=1), model)
    assert run_and_count_cells() == 5
    assert run_and_count_cells("--quants", f"Q4_0,{tiny_model()}") == 6
    assert len({results["rows"][0]["quality"]["kld_mean"] for results in all_results}) == 3
    for earlier in all_results[:-1]:
        assert (
            run_json("report", output_directory / "earlier" / earlier["id"])["rows"]
            == earlier["rows"]
        )


def test_local_files_are_labelled_by_quant_or_file_name(run_json, tiny_model, tmp_path):
    shutil.copy(tiny_model(quant="Q4_0", seed=1), other := tmp_path / "tuned, v2.gguf")
    files = f"{tiny_model(quant='Q4_0')},{tiny_model()}"
    results = run_json(
        "compare", "--quants", files, "--quants", other, "--measure", "text", *QUICK_OPTIONS
    )
    assert list(results["quants"]) == ["tiny-Q4_0", "Q8_0", "tuned, v2"]
    assert results["reference"]["quant"] == "Q8_0"
    assert "smollm2" not in results["settings"]["model"]
    assert "is quantized too" in results["notices"][0]


def test_a_reference_with_a_candidates_quant_gets_a_distinct_label(run_json, tiny_model, tmp_path):
    shutil.copy(tiny_model(seed=1), other := tmp_path / "other.gguf")
    results = run_json(
        "compare", tiny_model(), "--reference", other, "--measure", "text", *QUICK_OPTIONS
    )
    assert (list(results["quants"]), results["reference"]["quant"]) == (["tiny-Q8_0"], "other")


def test_recommended_commands_use_the_measured_settings(run_json, tiny_model, tmp_path):
    reasoning_template = tiny.CHATML + "{% if enable_thinking is false %}!{% endif %}"
    (prompts := tmp_path / "long.txt").write_text("x" * 4500)
    model = tiny_model(template=reasoning_template, context=16384)
    recommendation = run_json("compare", model, "--prompts", prompts, *QUICK_OPTIONS)[
        "recommendation"
    ]
    assert "--reasoning off" in recommendation["localspec"]
    assert "-c 6144 --reasoning off" in recommendation["llama_server"]
    recommendation = run_json("compare", tiny_model("mamba"), "-md", tiny_model(), *QUICK_OPTIONS)[
        "recommendation"
    ]
    assert "--plain --temp 0" in recommendation["localspec"]


def test_damaged_results_are_archived_and_rebuilt(run_json, tiny_model, tmp_path):
    command = "compare", tiny_model(), *QUICK_OPTIONS, "--out", tmp_path
    first = run_json(*command)
    (tmp_path / "results.json").write_text("{")
    assert run_json(*command) == first
    assert [path.read_text() for path in tmp_path.glob("earlier/*/results.json")] == ["{"]


def test_user_prompts_are_saved_only_with_out(cli, tiny_model, tmp_path, home):
    (prompts := tmp_path / "prompts.txt").write_text("my secret plan\n")
    process = cli("compare", tiny_model(), "--prompts", prompts, *QUICK_OPTIONS)
    assert (process.returncode, "--out DIR" in process.stderr) == (0, True)
    assert not (home / "comparisons").exists()
    assert cli("compare", tiny_model(), *QUICK_OPTIONS).returncode == 0
    assert len(list(home.glob("comparisons/*/results.json"))) == 1


def test_fail_above_kld_sets_the_exit_code_after_printing(cli, tiny_model, tmp_path):
    options = (
        tiny_model(quant="F16"),
        "--measure",
        "text",
        *QUICK_OPTIONS,
        "--out",
        tmp_path / "out",
    )
    process = cli("compare", *options, "--fail-above-kld", 0.01, "--json")
    assert (process.returncode, json.loads(process.stdout)["complete"]) == (1, True)
    assert "Q4_0 (" in (line := process.stderr.splitlines()[-1])
    assert "Q8_0" not in line
    assert cli("compare", *options, "--fail-above-kld", 5).returncode == 0


def test_a_bad_prompt_line_is_reported_before_model_resolution(refused, tmp_path, home):
    (prompts := tmp_path / "prompts.jsonl").write_text('{"prompt": "fine"}\n\nnot JSON\n')
    assert "prompts.jsonl, line 3" in refused(1, "compare", "missing.gguf", "--prompts", prompts)


def test_invalid_inputs_are_rejected_before_any_cell(refused, tiny_model, tmp_path):
    (short := tmp_path / "short.txt").write_text("fine\n" + "x" * 600)
    (existing_directory := tmp_path / "mine").mkdir()
    (existing_directory / "results.json").write_text('{"mine": 1}')
    incompatible_model = tiny_model(other_vocabulary=True)
    for options, cause in (
        (("--prompts", short), "short.txt, line 2: the prompt has 6"),
        (("--text", existing_directory / "results.json"), "too short"),
        (("--text", tmp_path / "nowhere"), "can't read"),
        (("--reference", incompatible_model), "can't be compared"),
        (("--drafts", incompatible_model), "vocabulary differs"),
        (("--out", existing_directory), "has a results.json already"),
        (("--out", short), "can't write"),
        (("-c", 16_000_000, "--drafts", tiny_model(kv_heads=4, head_size=256)), "GiB is free"),
    ):
        assert cause in refused(1, "compare", tiny_model(), *options)
    assert "--raw" in refused(1, "compare", tiny_model(template=None))
    assert [path.name for path in existing_directory.iterdir()] == ["results.json"]


@pytest.mark.parametrize(
    "options",
    [
        "--quants Q8_0,Q9_9",
        "--quants ,",
        "--accept exact,maybe",
        "--temp 0,warm",
        "--temp nan",
        "--measure taste",
        "--chunks 0",
        "--max-memory 8000",
        "--max-kld nan",
        "--measure speed --max-kld 1",
        "--json --format csv",
        "smollm2-135m -m smollm2-360m",
        "--ray local",
    ],
)
def test_usage_errors_exit_with_2(refused, options, home):
    assert refused(2, "compare", *options.split())
    assert not (home / "models").exists()


@pytest.mark.hub
def test_smollm2_metrics_match_llama_perplexity(run_json, tmp_path):
    options = "--quants", "Q8_0,Q4_0", "--chunks", 4, "--max-prompts", 5, "-n", 24, "--temp", 0
    results = run_json("compare", "smollm2-135m", *options, "--accept", "exact", "--out", tmp_path)
    q8, q4 = results["rows"]
    assert results["reference"]["quant"] == "BF16"
    # As llama-perplexity gives them for these files and chunks. Activations are rounded
    # a little differently on other kernels, so Q8_0 gets twice the stated error.
    assert q8["quality"]["kld_mean"] == pytest.approx(0.00394, abs=2 * 0.000129)
    assert q4["quality"]["kld_mean"] == pytest.approx(0.2347, rel=0.05)
    assert q4["quality"]["perplexity"] == pytest.approx(17.408, rel=0.02)
    assert q8["answers"]["loss"] < q4["answers"]["loss"]
    assert results["recommendation"]["row"] == 0


def test_a_rule_that_needs_a_draft_model_gets_no_rows_without_one(cli, tiny_model, tmp_path):
    options = "--accept", "top-k:3", "--measure", "speed", "--out", tmp_path
    process = cli("compare", tiny_model(), *options, *QUICK_OPTIONS)
    assert (process.stdout + process.stderr).count("top-k:3") == 1
    results = json.loads((tmp_path / "results.json").read_text())
    assert [row["accept"] for row in results["rows"]] == ["exact"]
    assert "top-k:3" not in (tmp_path / "samples.jsonl").read_text()


@pytest.mark.parametrize("temp", [0, 1])
def test_sampling_metadata_changes_neither_answers_nor_the_command(
    cli, run_json, tiny_model, tmp_path, temp
):
    metadata = {"general.sampling.top_k": 1, "general.sampling.penalty_repeat": 5}
    model = tiny.write_model(tmp_path / "with-defaults.gguf", metadata=metadata)
    files = f"{model},{tiny_model(quant='F32')}"
    options = "--measure", "speed", "--max-prompts", 1, "-n", 60, "--temp", temp, "-t", 1
    results = run_json("compare", "--quants", files, *options, "--out", tmp_path)
    first, second = map(json.loads, (tmp_path / "samples.jsonl").read_text().splitlines())
    assert first["tokens"] == second["tokens"]
    _, *command, _ = shlex.split(results["recommendation"]["localspec"])
    prompt = first["messages"][0]["content"]
    process = cli(*command, "-m", model, "--plain", "-n", 60, "-s", 1, "--json", prompt)
    assert json.loads(process.stdout)["tokens"] == first["tokens"]


@pytest.fixture
def import_path(tmp_path, monkeypatch):
    """A directory whose modules take precedence in child processes."""
    (directory := tmp_path / "modules").mkdir()
    monkeypatch.setenv("PYTHONPATH", str(directory), prepend=os.pathsep)
    monkeypatch.chdir(directory)
    return directory


def test_changed_code_invalidates_cached_cells(cli, run_json, tiny_model, tmp_path, import_path):
    for package in (localspec, localspec_drafters):
        shutil.copytree(Path(package.__file__).parent, import_path / package.__name__)
    (import_path / "localspec" / "store" / "models.toml").write_text("format = 1\n")
    output_directory = tmp_path / "out"
    command = "compare", tiny_model(), "--measure", "text", "--chunks", 1, "--out", output_directory
    original = run_json(*command)
    assert "with 1 cells from before" in cli(*command).stderr
    for cell_count, name in enumerate(
        ("localspec/engine/engine.py", "localspec_drafters/__init__.py"), 2
    ):
        with (import_path / name).open("a") as source:
            source.write("UPGRADED = True\n")
        run_json(*command)
        assert len(list(output_directory.glob("cells/*.json"))) == cell_count
    assert run_json("report", output_directory / "earlier" / original["id"]) == original


def test_a_missing_ray_is_reported_before_any_model_is_fetched(refused, import_path, home):
    (import_path / "ray.py").write_text("raise ImportError")
    cause = "Ray has no build" if sys.version_info >= (3, 15) else "the extra `ray`"
    assert cause in refused(1, "compare", "missing.gguf", "--ray", "auto")
