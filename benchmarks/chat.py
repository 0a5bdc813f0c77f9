"""`localspec chat` in a pseudo-terminal, compared with `localspec run` on the same tokens."""

import argparse
import fcntl
import os
import pty
import re
import select
import struct
import subprocess
import sys
import termios
import time
from contextlib import contextmanager, nullcontext, suppress
from dataclasses import replace
from itertools import accumulate
from statistics import median

import numpy as np
import psutil
from common import LOCALSPEC, report_measurement

from localspec.chat import archive
from localspec.chat.conversation import Chat, Turn

SHORT_ARGUMENTS = "Explain how a hash table works, with an example in Python.", "-n", 256
LONG_ARGUMENTS = (
    "Write 60 short Python functions for common string tasks. Give each a numbered heading, a "
    "sentence of explanation and its own code block.",
    *("-n", 2000),
)
TAIL_TOKEN_COUNT = 400


class Terminal:
    """A localspec command in a pseudo-terminal. Its output is recorded with timestamps."""

    def __init__(self, *arguments: object) -> None:
        self.fd, child_fd = pty.openpty()
        fcntl.ioctl(child_fd, termios.TIOCSWINSZ, struct.pack("4H", 50, 160, 0, 0))
        self.start_time = time.perf_counter()
        self.chunks = []
        command = [*LOCALSPEC, *map(str, arguments)]
        self.process = subprocess.Popen(command, stdin=child_fd, stdout=child_fd, stderr=child_fd)
        os.close(child_fd)

    def wait_for(self, pattern: str) -> float:
        recent = b""
        while not re.search(pattern.encode(), recent):
            if not select.select([self.fd], [], [], 30)[0]:
                sys.exit(f"{pattern} never appeared")
            self.chunks.append((time.perf_counter(), data := os.read(self.fd, 1 << 16)))
            recent = recent[-200:] + data
        return time.perf_counter()

    def send_keys(self, keys: str) -> float:
        os.write(self.fd, keys.encode())
        return time.perf_counter()


@contextmanager
def open_chat(*options: object):
    """Once the model is loaded, yield the terminal and the seconds until the first frame."""
    terminal = Terminal("chat", *options)
    existing_ids = {summary.id for summary in archive.list_chats()}
    try:
        startup_seconds = terminal.wait_for("or type .help") - terminal.start_time
        terminal.wait_for(r"\d+/\d{4}")
        yield terminal, startup_seconds
    finally:
        worker = psutil.Process(terminal.process.pid).children()
        terminal.send_keys("\x11")
        with suppress(OSError):
            while os.read(terminal.fd, 1 << 16):
                pass
        terminal.process.wait()
        psutil.wait_procs(worker, 30)
        for chat_id in {summary.id for summary in archive.list_chats()} - existing_ids:
            archive.delete_chat(chat_id)


def measure_chat(prompt: str, options: list[object]):
    """The answer, its rate over the last tokens, and the UI's share of one core."""
    with open_chat(*options) as (terminal, startup_seconds):
        ui_process = psutil.Process(terminal.process.pid)
        terminal.send_keys(prompt + "\r")
        start_time = terminal.wait_for("tok/s")
        start_cpu_seconds = sum(ui_process.cpu_times()[:2])
        seconds = terminal.wait_for("cut off by") - start_time
        cpu_share = (sum(ui_process.cpu_times()[:2]) - start_cpu_seconds) / seconds
        answer = archive.read_chat(archive.find_chat_id("last")).turns[-1]
    counts = [
        (timestamp, int(count))
        for timestamp, data in terminal.chunks
        for count in re.findall(rb"(\d+)/\d{4}", data)
    ]
    times, tokens = zip(*(sample for sample in counts if sample[0] >= start_time), strict=True)
    tail_rate = TAIL_TOKEN_COUNT / (
        times[tokens.index(tokens[-1])] - np.interp(tokens[-1] - TAIL_TOKEN_COUNT, tokens, times)
    )
    return answer, tail_rate, cpu_share, startup_seconds


def measure_run(prompt: str, options: list[object], answer: Turn) -> tuple[float, float]:
    """The same answer's rate, and that over its last tokens."""
    terminal = Terminal("run", prompt, *options)
    terminal.wait_for(r"tokens at \S+/s")
    terminal.process.wait()
    os.close(terminal.fd)
    output = b"".join(data for _, data in terminal.chunks).replace(b"\r", b"")
    start = output.index(answer.text.encode())  # fails unless both wrote the same text
    lengths = list(accumulate(len(data.replace(b"\r", b"")) for _, data in terminal.chunks))
    token_end_offsets = [
        start + count for count in accumulate(len(token.text.encode()) for token in answer.marks)
    ]
    tail_start_time, tail_end_time = (
        terminal.chunks[np.searchsorted(lengths, token_end_offsets[index])][0]
        for index in (max(-TAIL_TOKEN_COUNT - 1, -len(token_end_offsets)), -1)
    )
    return float(re.search(rb"tokens at (\S+)/s", output)[1]), TAIL_TOKEN_COUNT / (
        tail_end_time - tail_start_time
    )


@contextmanager
def create_long_chat(answer: Turn):
    """200 messages that are truncated from the prompt, so that `run` generates the same answer."""
    truncated_answer = replace(
        answer, run=replace(answer.run, first=200, finish="stop", seconds=0.0)
    )
    chat_file = archive.ChatFile()
    chat_file.save_chat(Chat(None, (Turn("user", SHORT_ARGUMENTS[0]), truncated_answer) * 100))
    chat_file.close()
    try:
        yield "--resume", chat_file.id
    finally:
        archive.delete_chat(chat_file.id)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="smollm2-1.7b:Q8_0")
    parser.add_argument("--pairs", type=int, default=7)
    arguments = parser.parse_args()
    shared_options = ["-m", arguments.model, "--temp", 0]
    results, startup_times = [], []
    answer = Turn("assistant")

    for name, (prompt, *options) in (
        ("a new chat", SHORT_ARGUMENTS),
        ("a chat of 200 messages", SHORT_ARGUMENTS),
        ("the end of 2,000 tokens", LONG_ARGUMENTS),
    ):
        ratios, cpu_shares = [], []
        for _ in range(arguments.pairs):
            with create_long_chat(answer) if "200 m" in name else nullcontext(()) as resume_options:
                answer, tail_rate, cpu_share, startup_seconds = measure_chat(
                    prompt, [*shared_options, *options, *resume_options]
                )
            run_rate, run_tail_rate = measure_run(prompt, [*shared_options, *options], answer)
            ratios.append(
                tail_rate / run_tail_rate
                if prompt == LONG_ARGUMENTS[0]
                else answer.tokens_per_second / run_rate
            )
            cpu_shares.append(cpu_share)
            startup_times.append(startup_seconds)
        spread = ", ".join(f"{ratio:.2f}" for ratio in sorted(ratios))
        summary_text = f"{median(ratios):.3f}x run's rate ({spread}); "
        summary_text += f"screen {median(cpu_shares):.1%} of a core"
        results.append(report_measurement(name, summary_text, "0.95x", median(ratios) >= 0.95))
    summary_text = f"{median(startup_times):.2f} s, at most {max(startup_times):.2f}"
    results.append(
        report_measurement("the screen appears", summary_text, "1 s", max(startup_times) <= 1)
    )

    cancel_latencies = []
    with open_chat(*shared_options) as (terminal, _):
        for _ in range(5):
            terminal.send_keys(LONG_ARGUMENTS[0] + "\r")
            terminal.wait_for("Esc stops")
            time.sleep(3)
            press_time = terminal.send_keys("\x1b")
            cancel_latencies.append(terminal.wait_for(r"\(stopped\)") - press_time)
            terminal.send_keys("/clear\r")
            time.sleep(0.5)
    results.append(
        report_measurement(
            "Esc", f"at most {max(cancel_latencies):.2f} s", "0.5 s", max(cancel_latencies) <= 0.5
        )
    )
    sys.exit(not all(results))


if __name__ == "__main__":
    main()
