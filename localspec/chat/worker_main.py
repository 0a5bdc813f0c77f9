"""The worker process. It reads jobs from stdin and writes events to stdout, both pickled.

A message is (job_id, job), where `job=None` cancels that job. The process exits at EOF on stdin.
"""

import gc
import os
import pickle
import sys
import threading
from contextlib import suppress
from functools import partial
from queue import SimpleQueue
from typing import IO

from localspec.chat.protocol import ChatJob, JobFinished, WorkerEvent
from localspec.chat.worker import ChatWorker
from localspec.errors import LocalspecError

type QueuedJob = tuple[int, ChatJob, threading.Event]


def main() -> None:
    event_pipe = os.fdopen(os.dup(sys.stdout.fileno()), "wb")
    os.dup2(sys.stderr.fileno(), sys.stdout.fileno())  # a library's print must not reach the pipe
    jobs: SimpleQueue[QueuedJob | None] = SimpleQueue()
    worker = ChatWorker()
    job_lock = threading.Lock()
    gc.freeze()  # a full collection would stall decoding for as long as a forward pass
    threading.Thread(target=_read_jobs, args=(jobs, job_lock), daemon=True).start()
    while queued_job := jobs.get():
        job_id, job, cancel = queued_job
        send_event = partial(_send_event, event_pipe, job_id)
        final_event = JobFinished()
        with job_lock:
            try:
                if not cancel.is_set():
                    worker.run_job(job, send_event, cancel)
            except (LocalspecError, OSError) as error:
                final_event = JobFinished(str(error))
        send_event(final_event)
    worker.close()
    os._exit(0)


def _read_jobs(jobs: SimpleQueue[QueuedJob | None], job_lock: threading.Lock) -> None:
    cancel_events: dict[int, threading.Event] = {}
    with suppress(EOFError, OSError, pickle.UnpicklingError):
        while True:
            job_id, job = pickle.load(sys.stdin.buffer)
            if job:
                cancel_events = {job_id: threading.Event()}
                jobs.put((job_id, job, cancel_events[job_id]))
            elif job_id in cancel_events:
                cancel_events[job_id].set()
    if not jobs.empty() or not job_lock.acquire(blocking=False):
        os._exit(0)  # the store's writes are atomic, so a download may be interrupted
    jobs.put(None)


def _send_event(pipe: IO[bytes], job_id: int, event: WorkerEvent) -> None:
    try:
        pickle.dump((job_id, event), pipe)
        pipe.flush()
    except OSError:
        os._exit(0)


if __name__ == "__main__":
    main()
