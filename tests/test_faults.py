"""A full disk, simulated with RLIMIT_FSIZE.

benchmarks/faults.py injects random kills, and fills a real file system.
"""

import json
import re
import subprocess
import sys

import pytest

from localspec.runtime.metadata import read_metadata

pytest.importorskip("resource")


def run_with_file_limit(max_bytes, *arguments):
    script = f"""
import resource
resource.setrlimit(resource.RLIMIT_FSIZE, ({max_bytes}, {max_bytes}))
import localspec.__main__
"""
    command = [sys.executable, "-c", script, *map(str, arguments)]
    return subprocess.run(command, input="", capture_output=True, text=True)


def get_error_line(process):
    assert (process.returncode, process.stdout) == (1, ""), process.stderr
    (line,) = [line for line in process.stderr.splitlines() if "%" not in line]
    assert line.startswith("localspec: error: ")
    return line


@pytest.mark.parametrize("source", ["hub", "file"])
def test_a_partially_written_model_is_not_stored(cli, hub, home, tiny_model, source):
    name = "own/model:Q8_0" if source == "hub" else f"{tiny_model(quant='F32')}:Q8_0"
    process = run_with_file_limit(500_000, "models", "pull", name)
    assert re.search("too large|space", get_error_line(process))
    assert not list(home.glob("models/**/*.gguf"))
    model_path = cli("models", "pull", name).stdout.strip()
    assert read_metadata(home / model_path).size == read_metadata(tiny_model()).size


def test_run_succeeds_without_disk_space(home, tiny_model):
    process = run_with_file_limit(0, "run", "-m", tiny_model(), "-n", 5, "--json", "hi")
    assert len(json.loads(process.stdout)["tokens"]) == 5


def test_compare_resumes_from_finished_cells_after_a_write_error(cli, tiny_model, tmp_path):
    grid = "--quants", tiny_model(), "--measure", "text", "--chunks", 2
    arguments = "compare", tiny_model(quant="F16"), *grid, "--json"
    process = run_with_file_limit(100_000, *arguments, "--out", tmp_path)
    assert "report.html" in get_error_line(process)
    resumed = cli(*arguments, "--out", tmp_path)
    assert json.loads(resumed.stdout)["complete"]
    assert "with 2 cells from before" in resumed.stderr
