"""A FIFO queue of requests for the engine, which runs on a dedicated thread."""

import asyncio
import threading
from collections.abc import Callable, Coroutine, Iterator
from concurrent.futures import ThreadPoolExecutor

from localspec.engine.engine import Engine
from localspec.server.errors import APIError

type ResponseProducer = Callable[[Engine, threading.Event], Iterator[bytes]]
"""Yields a response body on the engine's thread, and returns early once the event is set."""


class RequestQueue:
    def __init__(self, load_engine: Callable[[], Engine], max_waiting: int) -> None:
        """`max_waiting` does not count the running request."""
        self._executor = ThreadPoolExecutor(1, "engine")
        self.engine = self._executor.submit(load_engine).result()
        self._max_waiting = max_waiting
        self._engine_lock = asyncio.Lock()
        self._tasks: set[asyncio.Task[None]] = set()

    def submit_request(self, producer: ResponseProducer) -> RequestHandle:
        if len(self._tasks) > self._max_waiting:
            raise APIError(429, f"the queue of {self._max_waiting} is full", "rate_limit_exceeded")
        handle = RequestHandle(producer, self._run_on_engine_thread)
        self._tasks.add(handle.task)
        handle.task.add_done_callback(self._tasks.discard)
        return handle

    async def _run_on_engine_thread(self, function: Callable[[Engine], None]) -> None:
        async with self._engine_lock:
            await asyncio.get_running_loop().run_in_executor(self._executor, function, self.engine)


class RequestHandle:
    """A submitted request. Its output buffer is unbounded, so a slow client blocks no other."""

    def __init__(
        self,
        producer: ResponseProducer,
        schedule: Callable[[Callable[[Engine], None]], Coroutine[None, None, None]],
    ) -> None:
        self._producer = producer
        self._cancel = threading.Event()
        self._loop = asyncio.get_running_loop()
        self._output: asyncio.Queue[bytes | APIError | None] = asyncio.Queue()
        self.task = asyncio.create_task(schedule(self._produce_output))

    def abort_request(self) -> None:
        self._cancel.set()
        self.task.cancel()
        self._output.put_nowait(None)

    async def read_output(self) -> bytes:
        """Wait for output, and return all that is buffered. Empty bytes mean end of stream."""
        chunks: list[bytes] = []
        while not chunks or not self._output.empty():
            if not isinstance(item := await self._output.get(), bytes):
                if item and not chunks:
                    raise item
                self._output.put_nowait(item)
                break
            chunks.append(item)
        return b"".join(chunks)

    def _produce_output(self, engine: Engine) -> None:
        api_error = None
        try:
            for chunk in self._producer(engine, self._cancel):
                self._loop.call_soon_threadsafe(self._output.put_nowait, chunk)
        except Exception as error:
            api_error = APIError.from_exception(error)
        self._loop.call_soon_threadsafe(self._output.put_nowait, api_error)
