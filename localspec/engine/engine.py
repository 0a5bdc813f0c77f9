"""The engine that every front end and Python caller uses."""

import threading
from collections.abc import Callable, Generator, Mapping
from collections.abc import Sequence as GenericSequence
from functools import partial
from typing import Self

import numpy as np

from localspec.config.request import Request
from localspec.config.setup import Setup
from localspec.decoding.sampling import Logits
from localspec.engine.loading import LoadedModels
from localspec.engine.locking import ModelLock
from localspec.engine.outputs import Piece, Result
from localspec.engine.scheduler import Scheduler
from localspec.engine.sequence import Sequence
from localspec.engine.validation import validate_request
from localspec.errors import ContextError, UsageError
from localspec.plugin import Coverage
from localspec.system.progress import Progress, ignore_progress


class Engine:
    """A loaded model, with its drafters. It runs one request at a time."""

    def __init__(self, setup: Setup | None = None, progress: Progress = ignore_progress) -> None:
        self._models = LoadedModels(setup or Setup(), progress)
        self._lock = lock = ModelLock(self._models.close)
        self._models.close_on_collection(self, lock.close)

        def report_progress(task: str, fraction_done: float) -> None:
            progress(task, fraction_done)
            lock.require_open()  # `close` must not wait for the rest of a prefill

        self._scheduler = Scheduler(self._models, report_progress)

    @property
    def notices(self) -> GenericSequence[str]:
        """Lines for the user about options that have no effect, such as why speculation is off."""
        return self._models.notices

    @property
    def coverage(self) -> Coverage:
        """Which of the target's matmul and attention nodes run on tuned kernels."""
        return self._models.target.coverage

    @property
    def kernels(self) -> str:
        return self._models.target.kernels

    @property
    def quant(self) -> str:
        return self._models.target.model.metadata.quant

    @property
    def sampling_defaults(self) -> Mapping[str, float]:
        """The model's `general.sampling.*` values, for the fields that a request does not set."""
        return self._models.target.model.metadata.sampling_defaults

    @property
    def has_draft(self) -> bool:
        """Whether a draft model is loaded."""
        return self._models.get_draft_scorer() is not None

    @property
    def recurrent(self) -> bool:
        """Whether the target has a recurrent state, which makes a long rollback slow."""
        return self._models.target.model.recurrent

    @property
    def context(self) -> int:
        """The most tokens of prompt and answer: -c, or the trained context if memory allows."""
        return self._models.max_context

    def generate(self, request: Request, cancel: threading.Event | None = None) -> Result:
        *_, result = self.stream(request, cancel)
        assert isinstance(result, Result)
        return result

    def stream(
        self, request: Request, cancel: threading.Event | None = None
    ) -> Generator[Piece | Result]:
        """A Piece for each token, then the Result. Setting `cancel` ends the answer early."""
        scheduler, cancel = self._scheduler, cancel or threading.Event()
        validate_request(request)
        sequence = self._run_exclusive(partial(Sequence, request, self._models, cancel))
        try:
            self._lock.run_locked(partial(scheduler.admit_sequence, sequence))
            while not sequence.is_finished:
                for event in self._lock.run_locked(scheduler.run_step):
                    self._lock.require_open()
                    yield event
        finally:
            # With no call in this block, a KeyboardInterrupt can't leave the engine occupied.
            if scheduler.running is sequence:
                scheduler.running = None

    def encode(self, request: Request) -> list[int]:
        """Tokenize a request's prompt."""
        return self._run_exclusive(partial(self._models.encode_prompt, request))

    def piece(self, token: int) -> bytes:
        """Detokenize one token. The bytes may be part of a character; a control token has none."""

        def get_piece() -> bytes:
            vocabulary = self._models.target.model.vocabulary
            vocabulary.require_tokens([token])
            return vocabulary.get_piece(token)

        return self._lock.run_locked(get_piece)

    def spell(self, token: int, partial: str | None = None) -> str:
        """A token's display text, which for a control token is its name.

        Incomplete UTF-8 gives `partial`, or escaped bytes if that is None.
        """
        try:
            text = (data := self.piece(token)).decode()
        except UnicodeDecodeError:
            return data.decode(errors="backslashreplace") if partial is None else partial
        vocabulary = self._models.target.model.vocabulary
        return text or self._lock.run_locked(lambda: vocabulary.get_token_text(token))

    def read(self, tokens: GenericSequence[int], first: int, *, draft: bool = False) -> Logits:
        """A forward pass: the target's or draft model's logits for `tokens[first:]`."""

        def compute_logits() -> Logits:
            self._models.target.model.vocabulary.require_tokens(tokens)
            if not 0 <= first < len(tokens):
                raise UsageError(f"first={first} is outside range({len(tokens)})")
            if not (runner := self._models.get_draft_scorer() if draft else self._models.target):
                raise UsageError("draft=True, but no draft model is loaded")
            if len(tokens) > runner.capacity:
                message = f"{len(tokens):,} tokens exceed the context of {runner.capacity:,}"
                raise ContextError(message)
            return np.concatenate([batch.copy() for batch in runner.compute_logits(tokens, first)])

        return self._run_exclusive(compute_logits)

    def reserve(self, tokens: int) -> None:
        """Allocate the KV caches for `tokens` tokens now, instead of during a request."""
        for runner in self._models.runners:
            self._run_exclusive(partial(runner.reserve_cells, tokens))

    def forget(self) -> None:
        """Clear the KV caches, the planner's estimates and the drafters' tables."""
        self._run_exclusive(self._scheduler.reset_planner)
        for runner in self._models.runners:
            self._run_exclusive(runner.clear_cache)

    def check_health(self) -> None:
        """Raise the error that any request would get: the engine is closed, or a file changed."""
        self._lock.require_open()
        for runner in self._models.runners:
            runner.model.require_unmodified()

    def close(self) -> None:
        """Free the models. It may be called from any thread, a callback or a signal handler."""
        self._lock.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _run_exclusive[Value](self, function: Callable[[], Value]) -> Value:
        """Call `function` under the lock, unless a sequence is running."""

        def run_if_idle() -> Value:
            self._scheduler.require_idle()
            return function()

        return self._lock.run_locked(run_if_idle)
