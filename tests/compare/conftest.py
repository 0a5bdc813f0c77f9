import json
import subprocess
import sys
import time

import pytest


@pytest.fixture
def grid_arguments(tiny_model):
    """The arguments of a small comparison with every type of cell."""
    return (
        *("compare", tiny_model(quant="F16"), "--quants", "Q8_0,Q4_0", "--temp", "0,1"),
        *("--drafts", tiny_model(quant="Q4_1"), "--chunks", 18, "--max-prompts", 6, "-n", 24),
    )


@pytest.fixture
def run_json(cli):
    def run_command(*arguments):
        process = cli(*arguments, "--json")
        assert process.returncode == 0, process.stderr
        return json.loads(process.stdout)

    return run_command


@pytest.fixture
def start_comparison():
    """Starts a comparison, and returns its process once it has saved `cell_count` cells."""
    processes = []

    def start_process(arguments, output_directory, cell_count):
        command = [
            sys.executable,
            "-m",
            "localspec",
            *map(str, arguments),
            "--out",
            output_directory,
            "--json",
        ]
        processes.append(
            subprocess.Popen(command, stdin=subprocess.DEVNULL, stdout=subprocess.PIPE)
        )
        while len(list(output_directory.glob("cells/*.json"))) < cell_count:
            assert processes[-1].poll() is None
            time.sleep(0.01)
        return processes[-1]

    yield start_process
    for process in processes:
        process.kill()
        process.communicate()


@pytest.fixture
def get_quality_metrics():
    """Extracts the metrics that do not depend on timings."""

    def extract_metrics(results):
        rows = [(row["quality"], row["answers"]) for row in results["rows"]]
        assert results["complete"]
        assert all(map(all, rows))
        return rows, results["reference"]

    return extract_metrics
