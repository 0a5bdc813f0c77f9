"""Serializes the calls into an engine's models, and frees them only when none is running."""

import os
import threading
from collections.abc import Callable

from localspec.errors import LocalspecError, ModelError, ResourceError


class ModelLock:
    """Reentrant, because progress callbacks and signal handlers run inside a call."""

    def __init__(self, free_models: Callable[[], None]) -> None:
        self._free_models = free_models
        self._lock = threading.RLock()
        self._process_id = os.getpid()
        self._in_call = self._closed = False

    def require_open(self) -> None:
        if os.getpid() != self._process_id:
            raise LocalspecError("an engine can't be used after a fork; create one in the child")
        if self._closed:
            raise ModelError("the engine is closed")

    def run_locked[Result](self, function: Callable[[], Result]) -> Result:
        self.require_open()
        with self._lock:
            nested = self._in_call
            try:
                self._in_call = True
                self.require_open()
                return function()
            except MemoryError as error:
                raise ResourceError(f"out of memory: {error}") from error
            finally:
                self._in_call = nested
                if self._closed:
                    self.close()

    def close(self) -> None:
        """Free the models now or, from inside a call, when that call returns."""
        self._closed = True
        if os.getpid() == self._process_id:
            with self._lock:
                if not self._in_call:
                    self._in_call = True  # never reset, so that the models are freed once
                    self._free_models()
