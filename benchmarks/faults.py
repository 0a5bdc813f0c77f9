"""Injects random kills and a full disk, and checks that exactly the finished work is stored.

Each job first runs uninterrupted, which gives its duration and its expected result. --small-disk is
an empty directory on a file system of a few dozen megabytes, such as a tmpfs, which this fills.
"""

import argparse
import hashlib
import json
import os
import random
import shutil
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from functools import partial
from pathlib import Path

import psutil
from common import LOCALSPEC, report_measurement, run_localspec

from chat import Terminal
from localspec.chat import archive

CATALOG_NAME = "smollm2-135m"
REPOSITORY = "HuggingFaceTB/SmolLM2-135M-Instruct"
STORED_MODELS_GLOB = "models/v1/*/*/[!.]*/*.gguf"


def kill_process_tree(pid: int) -> None:
    with suppress(psutil.NoSuchProcess):
        for process in [*psutil.Process(pid).children(recursive=True), psutil.Process(pid)]:
            process.kill()


def run_until_timeout(timeout: float, *arguments: object) -> bool:
    """Run the CLI, and kill it after `timeout` seconds. Returns False if it exited earlier."""
    streams = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.DEVNULL)
    with subprocess.Popen([*LOCALSPEC, *map(str, arguments)], **streams) as process:
        with suppress(subprocess.TimeoutExpired):
            process.wait(timeout)
            return False
        kill_process_tree(process.pid)
    return True


def hash_stored_models(home: Path) -> dict[str, str]:
    return {
        str(path.relative_to(home)): hashlib.sha256(path.read_bytes()).hexdigest()
        for path in home.glob(STORED_MODELS_GLOB)
    }


def time_command(*arguments: object) -> tuple[float, str]:
    start = time.perf_counter()
    output = run_localspec(*arguments)
    return time.perf_counter() - start, output


def run_pull_trials(model: str, home: Path, trial_count: int, rng: random.Random) -> list[bool]:
    seconds, _ = time_command("models", "pull", model)
    expected = hash_stored_models(home)
    passed = []
    while len(passed) < trial_count:
        shutil.rmtree(home / "models")
        if run_until_timeout(rng.uniform(0.2, 1) * seconds, "models", "pull", model):
            has_no_partial_file = hash_stored_models(home).items() <= expected.items()
            run_localspec("models", "pull", model)
            passed.append(has_no_partial_file and hash_stored_models(home) == expected)
    return passed


def parse_quality(output: str) -> list[object]:
    return [(row["quality"], row["answers"]) for row in json.loads(output)["rows"]]


def run_compare_trials(model: str, home: Path, trial_count: int, rng: random.Random) -> list[bool]:
    output_directory = home / "out"
    grid = "--quants", "Q8_0,Q4_0", "--measure", "quality", "--chunks", 1, "--max-prompts", 2
    arguments = "compare", model, *grid, "-n", 8, "--out", output_directory, "--json"
    run_localspec(*arguments)  # quantizes, so that the timed run doesn't
    shutil.rmtree(output_directory)
    seconds, expected = time_command(*arguments)
    passed = []
    while len(passed) < trial_count:
        shutil.rmtree(output_directory)
        if run_until_timeout(rng.uniform(0.2, 1) * seconds, *arguments):
            mtimes = {path: path.stat().st_mtime_ns for path in home.glob("out/cells/[!.]*")}
            is_equal = parse_quality(run_localspec(*arguments)) == parse_quality(expected)
            reused_cells = all(path.stat().st_mtime_ns == mtime for path, mtime in mtimes.items())
            passed.append(is_equal and reused_cells)
    return passed


def run_chat_trials(model: str, home: Path, trial_count: int, rng: random.Random) -> list[bool]:
    """Resume one chat after every kill. Its messages are queued, so it is never idle."""
    previous_texts = []
    passed = []
    for trial in range(trial_count):
        resume_flags = ["--resume", "last"] if trial else []
        terminal = Terminal("chat", "-m", model, "-n", 6, *resume_flags)
        terminal.wait_for(r"\d+/\d{4}")
        terminal.send_keys("".join(f"Count to {trial}{index}\r" for index in range(20)))
        deadline = time.perf_counter() + rng.uniform(0.5, 1.5)
        while terminal.wait_for("(?s).") < deadline:
            chats = (archive.read_chat(listing.id) for listing in archive.list_chats())
            saved_texts = [turn.text for chat in chats for turn in chat.turns]
        kill_process_tree(terminal.process.pid)
        terminal.process.wait()
        turns = archive.read_chat(archive.find_chat_id("last")).turns
        texts = [turn.text for turn in turns]
        is_intact = all(texts[: len(prefix)] == prefix for prefix in (previous_texts, saved_texts))
        passed.append(is_intact and all(turn.run.finish for turn in turns if turn.run))
        previous_texts = texts
    return passed


def reports_full_disk(*arguments: object, **environment: str) -> bool:
    """Whether the command exits with 1, and with a one-line error about disk space."""
    command = [*LOCALSPEC, *map(str, arguments)]
    process = subprocess.run(command, capture_output=True, text=True, env=os.environ | environment)
    error_lines = [line for line in process.stderr.splitlines() if "%" not in line]
    print(*error_lines, sep="\n")
    return process.returncode == 1 and len(error_lines) == 1 and "space" in error_lines[0]


def check_full_disk(directory: Path, model: str) -> bool:
    """Pull models that don't fit, then fill the disk before and during a comparison."""
    reported = [
        reports_full_disk("models", "pull", name, LOCALSPEC_HOME=str(directory / "home"))
        for name in (f"{REPOSITORY}:Q8_0", f"{model}:Q8_0")
    ]
    has_no_partial_file = not list(directory.glob("home/**/*.gguf"))
    arguments = "compare", model, "--measure", "text", "--chunks", 1, "--out", directory / "out"
    filler_path = directory / "filler"
    for free_bytes in (0, 20_000):
        filler_path.unlink(missing_ok=True)
        filler_path.write_bytes(bytes(shutil.disk_usage(directory).free - free_bytes))
        reported.append(reports_full_disk(*arguments))
    filler_path.unlink()
    is_complete = json.loads(run_localspec(*arguments, "--json"))["complete"]
    measurement = f"{sum(reported)} of {len(reported)} give a one-line error"
    passed = all(reported) and has_no_partial_file and is_complete
    return report_measurement("full disk", measurement, "all, and no data loss", passed)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kills", type=int, default=13, help="kills per job")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--small-disk", type=Path)
    arguments = parser.parse_args()
    rng = random.Random(arguments.seed)
    model = run_localspec("models", "pull", f"{CATALOG_NAME}:BF16")
    passed = []
    with tempfile.TemporaryDirectory() as temporary_directory:
        from huggingface_hub import snapshot_download

        checkpoint = snapshot_download(
            REPOSITORY,
            local_dir=f"{temporary_directory}/checkpoint",
            allow_patterns=["*.json", "model.safetensors"],
        )
        jobs = {
            "download": partial(run_pull_trials, f"{REPOSITORY}:BF16"),
            "conversion": partial(run_pull_trials, f"{checkpoint}:Q8_0"),
            "comparison": partial(run_compare_trials, model),
            "chat": partial(run_chat_trials, model),
        }
        for name, run_trials in jobs.items():
            home = Path(temporary_directory, name)
            os.environ["LOCALSPEC_HOME"] = str(home)
            outcomes = run_trials(home, arguments.kills, rng)
            measurement = f"{sum(outcomes)} of {len(outcomes)}"
            passed.append(
                report_measurement(f"kills in a {name}", measurement, "all", all(outcomes))
            )
        if arguments.small_disk:
            passed.append(check_full_disk(arguments.small_disk, model))
    sys.exit(not all(passed))


if __name__ == "__main__":
    main()
