"""Runs a chat's jobs on an engine: loads the models, and generates answers."""

import threading
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path
from statistics import median
from time import perf_counter

import numpy as np

from localspec.chat.conversation import GenerationInfo, TokenInfo
from localspec.chat.protocol import ChatJob, ModelReady, OutputDelta, ProgressUpdate, WorkerEvent
from localspec.chat.resume import format_label
from localspec.chat.settings import Settings
from localspec.chat.truncation import truncate_history
from localspec.config.request import Request
from localspec.config.setup import Setup
from localspec.engine.engine import Engine
from localspec.engine.loading import fetch_metadata, resolve_references
from localspec.engine.outputs import Piece, Result
from localspec.engine.validation import validate_request
from localspec.plugin import find_rule, get_rule_notice
from localspec.runtime.library import list_gpus
from localspec.system.hardware import count_usable_cores

MIN_EVENT_SECONDS = 0.03
"""The interval over which output and progress are batched, as each event wakes the UI process."""


class ChatWorker:
    _send_event: Callable[[WorkerEvent], None]
    _model_info: ModelReady

    def __init__(self) -> None:
        self._engine: Engine | None = None
        self._setup: Setup | None = None
        self._plain_latencies: list[tuple[int, float]] = []
        """(context length, seconds) of a plain pass: at length 1, and after the last answer."""
        self._last_progress_time = 0.0
        self._sent_notices: set[str] = set()
        """Each notice is sent once for a loaded model."""

    def run_job(
        self, job: ChatJob, send_event: Callable[[WorkerEvent], None], cancel: threading.Event
    ) -> None:
        self._send_event = send_event
        request = validate_request(_build_request(job.settings))
        engine = self._load_engine(job.settings)
        first_index = 0
        if job.messages:
            first_index, request = truncate_history(engine, request, job)
        rule_notice = get_rule_notice(request.accept, has_draft=engine.has_draft)
        rule_applies = bool(request.max_draft) and not rule_notice
        lossy = rule_applies and find_rule(request.accept).keeps == "neither"
        notices = tuple(
            notice
            for notice in (*engine.notices, rule_notice)
            if notice and notice not in self._sent_notices
        )
        self._sent_notices.update(notices)
        send_event(replace(self._model_info, lossy=lossy, notices=notices))
        if job.messages:
            prompt = engine.encode(request)
            generation = GenerationInfo(
                model=self._model_info.model,
                accept=job.settings.request.accept,
                lossy=lossy,
                seed=request.sampling.seed or 0,
                first=first_index,
                prompt_tokens=len(prompt),
                plain_tps=self._estimate_plain_tps(len(prompt)),
                context=engine.context,
            )
            self._stream_answer(engine, request, generation, prompt, cancel)

    def close(self) -> None:
        if self._engine:
            self._engine.close()
        self._engine = None

    def _load_engine(self, settings: Settings) -> Engine:
        """The old engine is closed only after the new models' files and metadata are fetched."""
        setup = replace(settings.setup, draft="none") if settings.is_plain else settings.setup
        if self._engine and self._setup in (settings.setup, setup):
            return self._engine
        self._send_event(ProgressUpdate(f"Loading {Path(settings.model).name}"))
        reference = resolve_references(setup)[0]
        metadata = fetch_metadata(setup, self._report_progress)[0]
        self.close()
        self._send_event(ProgressUpdate(f"Loading {metadata.path.name}"))
        self._engine = engine = Engine(setup, self._report_progress)
        self._setup = setup
        self._sent_notices.clear()
        if engine.kernels == "GPU":
            backend = list_gpus()[0].name
            cpu_saturated = False
        else:
            backend = f"CPU {engine.kernels}".removesuffix(" tuned")
            thread_count = setup.threads or count_usable_cores()
            cpu_saturated = thread_count >= count_usable_cores(logical=True)
        self._model_info = ModelReady(
            model=format_label(reference.name, reference.quant or metadata.quant),
            backend=backend,
            max_context=engine.context,
            lossy=False,
            cpu_saturated=cpu_saturated,
            notices=(),
            sampling_defaults=dict(engine.sampling_defaults),
        )
        self._plain_latencies = [(1, _time_plain_pass(engine, [0]))]
        return engine

    def _stream_answer(
        self,
        engine: Engine,
        request: Request,
        generation: GenerationInfo,
        prompt: list[int],
        cancel: threading.Event,
    ) -> None:
        self._send_event(OutputDelta(generation))
        pieces: list[Piece] = []
        first_token_time = last_send_time = 0.0
        for event in engine.stream(request, cancel):
            if isinstance(event, Result):
                result = event
                continue
            pieces.append(event)
            first_token_time = first_token_time or perf_counter()
            ends_step = event.token and not event.token.drafter
            if ends_step and (now := perf_counter()) > last_send_time + MIN_EVENT_SECONDS:
                seconds = now - first_token_time if last_send_time else 0.0
                self._send_event(_build_delta(engine, replace(generation, seconds=seconds), pieces))
                pieces = []
                last_send_time = now
        stats = result.stats
        generation = replace(
            generation, seconds=stats.decode_seconds, cached_tokens=stats.cached_tokens
        )
        self._send_event(_build_delta(engine, generation, pieces))
        tokens = prompt + result.tokens[:-1]
        if stats.drafted and not cancel.is_set() and not engine.recurrent:
            self._plain_latencies[1:] = [(len(tokens), _time_plain_pass(engine, tokens))]
        plain_tps = self._estimate_plain_tps((len(prompt) + len(tokens)) / 2)
        assert result.finish_reason != "tool_calls"  # the request has no tools
        generation = replace(generation, plain_tps=plain_tps, finish=result.finish_reason)
        self._send_event(OutputDelta(generation))

    def _estimate_plain_tps(self, context_length: float) -> float:
        """A forward pass's latency is linear in `context_length`."""
        lengths, seconds = zip(*self._plain_latencies, strict=True)
        return 1 / float(np.interp(context_length, lengths, seconds))

    def _report_progress(self, task: str, fraction_done: float) -> None:
        if perf_counter() > self._last_progress_time + MIN_EVENT_SECONDS or fraction_done == 1:
            self._last_progress_time = perf_counter()
            self._send_event(ProgressUpdate(task, fraction_done))


def _build_request(settings: Settings) -> Request:
    """The engine's request for `settings`, with its prompt still empty."""
    request = settings.request
    if settings.is_plain:
        request = replace(request, accept="exact", max_draft=0)
    return replace(
        request,
        sampling=request.sampling.resolve_seed(),
        odds=True,
        repeatable=request.sampling.seed is not None,
    )


def _time_plain_pass(engine: Engine, tokens: Sequence[int]) -> float:
    """The median seconds of a forward pass for `tokens[-1]`, with the others in the KV cache."""
    timestamps = [perf_counter()]
    for _ in range(3):
        engine.read(tokens, len(tokens) - 1)
        timestamps.append(perf_counter())
    return float(median(np.diff(timestamps)))


def _build_delta(
    engine: Engine, generation: GenerationInfo, pieces: Sequence[Piece]
) -> OutputDelta:
    tokens = []
    for piece in pieces:
        if (token := piece.token) and (logprobs := token.odds):
            target_text, top_text = (
                None if other == token.id else engine.spell(other)
                for other in (logprobs.pick, logprobs.likeliest)
            )
            token_info = TokenInfo(
                id=token.id,
                text=engine.spell(token.id, partial=piece.reasoning + piece.text),
                source="relaxed" if token.relaxed else token.drafter or "target",
                had_draft=bool(token.offers),
                probability=float(f"{logprobs.probability:.3g}"),
                rank=logprobs.rank,
                target_text=target_text,
                top_text=top_text,
            )
            tokens.append(token_info)
    text = "".join(piece.text for piece in pieces)
    reasoning = "".join(piece.reasoning for piece in pieces)
    return OutputDelta(generation, tuple(tokens), text, reasoning)
