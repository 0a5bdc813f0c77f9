"""Runs native calls on a thread of their own, with a chosen stack size and no signal handlers."""

import threading
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import suppress

_stack_size_lock = threading.Lock()


def run_in_thread[Result](function: Callable[[], Result], stack_size: int = 0) -> Result:
    """Call `function` on a new thread with `stack_size` bytes of stack, or the default for 0.

    Python runs signal handlers on the main thread only, so `function` either runs to completion or
    doesn't start. A KeyboardInterrupt in the caller propagates once that is the case.
    """
    future: Future[Result] = Future()

    def run_function() -> None:
        if future.set_running_or_notify_cancel():
            try:
                future.set_result(function())
            except BaseException as error:
                future.set_exception(error)

    try:
        _start_thread(run_function, stack_size)
        return future.result()
    finally:
        while not (future.cancel() or future.done()):
            with suppress(BaseException):  # a second interrupt
                future.exception()


def _start_thread(target: Callable[[], None], stack_size: int) -> None:
    with _stack_size_lock:
        previous_size = threading.stack_size(stack_size)
        try:
            threading.Thread(target=target).start()
        except RuntimeError as error:
            raise MemoryError(f"can't start a thread with stack_size={stack_size}") from error
        finally:
            threading.stack_size(previous_size)
