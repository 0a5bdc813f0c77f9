"""Shared by the benchmarks: prompt loading, subprocess runs of the CLI, and result reporting."""

import argparse
import json
import platform
import runpy
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path

import psutil

LOCALSPEC = [sys.executable, "-m", "localspec"]
TASKS = ("conversation", "translation", "summarization", "qa", "math_reasoning", "rag")


def create_argument_parser(description: str | None, per_task: int) -> argparse.ArgumentParser:
    argument_parser = argparse.ArgumentParser(description=description)
    argument_parser.add_argument("prompts", type=Path, help="Spec-Bench's question.jsonl")
    argument_parser.add_argument("--per-task", type=int, default=per_task, help="prompts per task")
    argument_parser.add_argument("--tokens", type=int, default=128)
    return argument_parser


def read_prompts(path: Path, per_task: int) -> list[tuple[str, str]]:
    """(task, first turn), evenly spaced within each task. MT-Bench's categories are one task."""
    prompts_by_task: dict[str, list[str]] = {}
    for line in filter(str.strip, path.read_text(encoding="utf-8-sig").split("\n")):
        record = json.loads(line)
        task = record["category"] if record["category"] in TASKS else "conversation"
        prompts_by_task.setdefault(task, []).append(record["turns"][0])
    return [
        (task, prompts[index * len(prompts) // per_task])
        for index in range(per_task)
        for task, prompts in prompts_by_task.items()
    ]


def run_localspec(*arguments: object) -> str:
    """Run the CLI and return its stdout. If it fails, exit with its stderr."""
    command = [*LOCALSPEC, *map(str, arguments)]
    process = subprocess.run(
        command, stdin=subprocess.DEVNULL, capture_output=True, encoding="utf-8"
    )
    if process.returncode:
        sys.exit(process.stderr)
    return process.stdout.strip()


def run_prompt(prompt: str, *arguments: object) -> dict:
    """The JSON result of `localspec run`, from a new process."""
    return json.loads(run_localspec("run", "--json", "-p", prompt, *arguments))


def measure_command(*command: object) -> tuple[float, int]:
    """The wall time in seconds, and the peak RSS in bytes of the process or any child.

    RSS includes mapped files, so it is an upper bound on private memory.
    """
    peak_rss = 0
    start = time.perf_counter()
    with tempfile.TemporaryFile("w+") as stderr_file:
        streams = {"stdin": subprocess.DEVNULL, "stdout": subprocess.DEVNULL, "stderr": stderr_file}
        with psutil.Popen(list(map(str, command)), **streams) as process:
            while process.poll() is None:
                with suppress(psutil.NoSuchProcess):
                    processes = process, *process.children()
                    peak_rss = max(peak_rss, *(each.memory_info().rss for each in processes))
                time.sleep(0.03)
        if process.returncode:
            stderr_file.seek(0)
            sys.exit(stderr_file.read())
    return time.perf_counter() - start, peak_rss


def write_random_model(path: Path, **options: object) -> Path:
    """Write a model with random weights through tests/tiny.py, unless `path` exists."""
    tiny = runpy.run_path(str(Path(__file__).parents[1] / "tests" / "tiny.py"))
    return path if path.exists() else tiny["write_model"](path, **options)


def describe_hardware() -> str:
    findings = json.loads(run_localspec("doctor", "--json", "-md", "none"))["findings"]
    topics = ("CPU", "cores", "CPU kernels")
    descriptions = (finding["text"] for finding in findings if finding["topic"] in topics)
    return "; ".join([platform.machine(), *descriptions])


def report_measurement(name: str, measurement: str, target: str, passed: bool) -> bool:
    """Print a measurement with its target, and return `passed`."""
    print(f"{name}: {measurement} (target {target}){'' if passed else ': MISSED'}", flush=True)
    return passed
