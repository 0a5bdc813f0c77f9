"""The UI's end of the pipes to the worker process."""

import asyncio
import pickle
import subprocess
import sys
import tempfile
import threading
from collections import deque
from collections.abc import AsyncIterator, Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from time import process_time

from localspec.chat.protocol import (
    ChatJob,
    JobFinished,
    ModelReady,
    OutputDelta,
    ProgressUpdate,
    WorkerEvent,
)

RENDER_CPU_SHARE = 0.08
"""The fraction of one core that rendering may use. It determines the frame interval."""

SATURATED_RENDER_CPU_SHARE = 0.015
"""The same when the engine's threads use every core, so that rendering preempts them."""

MIN_FRAME_SECONDS = 0.04
MAX_FRAME_SECONDS = 0.5

FRAME_COST_SMOOTHING = 0.3
"""The latest frame's weight in the moving average of CPU time per frame."""

type EventCallback = Callable[[int | None, WorkerEvent], None]
"""Takes a job ID and an event. The ID is None for the report that the process died."""


class WorkerProcess:
    """The subprocess, with one thread that writes its stdin and one that reads its stdout."""

    def __init__(self, on_event: EventCallback) -> None:
        self._stderr_file = tempfile.TemporaryFile()  # noqa: SIM115
        self.popen = subprocess.Popen(
            [sys.executable, "-P", "-m", "localspec.chat.worker_main"],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=self._stderr_file,
            start_new_session=True,
        )
        self._on_event: EventCallback | None = on_event
        self._writer = ThreadPoolExecutor(1)
        threading.Thread(target=self._read_events, daemon=True).start()

    @property
    def is_alive(self) -> bool:
        return self.popen.poll() is None and self._on_event is not None

    def send_job(self, job_id: int, job: ChatJob | None) -> None:
        """`job=None` cancels `job_id`. A thread writes, as a large job can fill the pipe."""
        self._writer.submit(self._write_message, (job_id, job))

    def close(self, *, kill: bool = False) -> None:
        assert self.popen.stdin
        self._on_event = None
        if kill:
            self.popen.kill()
        self._writer.submit(self.popen.stdin.close)

    def _write_message(self, message: object) -> None:
        """The executor discards a BrokenPipeError; `_read_events` reports the process's exit."""
        assert self.popen.stdin
        pickle.dump(message, self.popen.stdin)
        self.popen.stdin.flush()

    def _read_events(self) -> None:
        assert self.popen.stdout
        with self.popen.stdout, suppress(EOFError, pickle.UnpicklingError):
            while message := pickle.load(self.popen.stdout):
                if on_event := self._on_event:
                    on_event(*message)
        exit_code = self.popen.wait()
        with self._stderr_file as file:
            file.seek(0)
            last_line = file.read().decode(errors="replace").strip().rpartition("\n")[2]
        if on_event := self._on_event:
            cause = last_line or f"status {exit_code}"
            on_event(None, JobFinished(f"the worker process died ({cause})"))


class WorkerClient:
    """Runs one job at a time, and starts a worker process on demand."""

    def __init__(self) -> None:
        self.process: WorkerProcess | None = None
        self._job_id = 0
        self._events: deque[tuple[int | None, WorkerEvent]] = deque()
        self._wakeup = asyncio.Event()
        self._is_loading = False
        self._is_streaming = False
        self._is_cancelled = False
        self._cpu_saturated = False

    async def run_job(self, job: ChatJob) -> AsyncIterator[list[WorkerEvent]]:
        """Yield the job's events, batched by frame. A cancelled job has no `JobFinished`."""
        self._job_id += 1
        self._events.clear()
        self._is_streaming = self._is_cancelled = False
        if not (self.process and self.process.is_alive):
            self._loop = asyncio.get_running_loop()
            self._is_loading = True
            self.process = WorkerProcess(self._enqueue_event)
        self.process.send_job(self._job_id, job)
        frame_cost = 0.0
        last_cpu_time = process_time()
        while not self._is_cancelled:
            cpu_share = SATURATED_RENDER_CPU_SHARE if self._cpu_saturated else RENDER_CPU_SHARE
            interval = min(max(frame_cost / cpu_share, MIN_FRAME_SECONDS), MAX_FRAME_SECONDS)
            with suppress(TimeoutError):
                await asyncio.wait_for(self._wakeup.wait(), interval)
            self._wakeup.clear()
            received = [self._events.popleft() for _ in range(len(self._events))]
            if events := [event for job_id, event in received if job_id in (self._job_id, None)]:
                cpu_time = process_time()
                if self._is_streaming:
                    frame_cost += FRAME_COST_SMOOTHING * (cpu_time - last_cpu_time - frame_cost)
                last_cpu_time = cpu_time
                yield events
                if any(isinstance(event, JobFinished) for event in events):
                    return

    def cancel_job(self) -> None:
        """A download or a model load can't be interrupted, so this kills the process then."""
        self._is_cancelled = True
        self._wakeup.set()
        if self.process and self._is_loading:
            self.process.close(kill=True)
        elif self.process:
            self.process.send_job(self._job_id, None)

    def close(self) -> None:
        if self.process:
            self.process.close()

    def _enqueue_event(self, job_id: int | None, event: WorkerEvent) -> None:
        """Runs on the reader thread. The first and last deltas skip the frame interval."""
        self._events.append((job_id, event))
        is_urgent = isinstance(event, JobFinished | ModelReady)
        match event:
            case ProgressUpdate(fraction_done=None):
                self._is_loading = True
            case ModelReady():
                self._is_loading = False
                self._cpu_saturated = event.cpu_saturated
            case JobFinished():
                self._is_loading = False
            case OutputDelta() if job_id == self._job_id:
                is_urgent = not self._is_streaming or event.generation.finish is not None
                self._is_streaming |= bool(event.tokens)
        if is_urgent:
            with suppress(RuntimeError):  # the event loop is closed
                self._loop.call_soon_threadsafe(self._wakeup.set)
