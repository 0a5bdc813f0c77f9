"""A subclass of llama_cpp.Llama that generates tokens with the engine.

Every completion calls `generate`, so overriding it leaves prompts, chat formats and result formats
to the original code. The base class loads only the vocabulary, until a call falls back to it.
"""

import functools
import warnings
from collections.abc import Callable, Generator, Iterator, Mapping, Sequence
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal, override

import llama_cpp
import numpy as np
from numpy.typing import NDArray

from localspec.config.forms import Form
from localspec.config.request import Request
from localspec.config.setup import Setup
from localspec.dropin import arguments, schemas
from localspec.engine.engine import Engine
from localspec.engine.outputs import Piece
from localspec.engine.validation import validate_request
from localspec.errors import LocalspecError, UsageError
from localspec.plugin import find_rule, get_rule_notice
from localspec.runtime.metadata import read_metadata
from localspec.runtime.vocabulary import run_tokenizer
from localspec.store.drafts import find_stored_draft

BaseLlama = llama_cpp.Llama

_PRESERVED_ATTRIBUTES = (
    *("_seed", "cache", "chat_format", "chat_handler", "verbose", "last_n_tokens_size"),
    *("input_ids", "n_tokens"),
)
"""The mutable attributes that are preserved when the base class is initialized again."""


@dataclass(frozen=True)
class _FormRequest(Request):
    """A request whose constraint is given as a Form, such as a schema that is not strict."""

    form: Form | None = None

    @property
    @override
    def constraint(self) -> Form | None:
        return self.form


def _wrap_with_fallback(method: Callable[..., Any]) -> Any:
    """Wrap a method of the base class that needs its weights and its KV cache."""

    @functools.wraps(method)
    def call_method(self: Llama, *args: Any, **kwargs: Any) -> Any:
        self._prepare_fallback(method.__name__)
        return method(self, *args, **kwargs)

    return call_method


class Llama(BaseLlama):
    def __init__(
        self,
        model_path: str,
        *,
        draft: str | None = None,
        accept: str = "exact",
        kernels: Literal["auto", "ggml"] = "auto",
        **options: Any,
    ) -> None:
        """`draft`, `accept` and `kernels` are `localspec run`'s -md, --accept and --kernels."""
        self._stack = ExitStack()
        self.engine: Engine | None = None
        """None if every call falls back to llama-cpp-python."""
        find_rule(accept)
        self._engine_options: dict[str, Any] = {
            "draft": draft,
            "accept": accept,
            "kernels": kernels,
        }
        self._base_options = arguments.bind_arguments(BaseLlama.__init__, model_path, **options)
        self._is_vocab_only = False
        """Whether the base class has not loaded its weights."""
        self._is_cache_stale = False
        """Whether the base class's KV cache lacks tokens that are in `input_ids`."""
        self._chat_arguments: Mapping[str, Any] | None = None
        """The arguments of the current chat call."""
        self._token_limit: int | None = None
        """The token limit of the completion that calls `generate` next."""
        self._needs_logprobs = False
        """Whether the completion that calls `generate` next reads `scores`."""
        self._streams = ExitStack()
        fallback_cause = ", ".join(arguments.find_unsupported_in_init(self._base_options))
        if not fallback_cause:
            try:
                self._load_engine(Path(model_path).absolute())
                return
            except LocalspecError as error:
                if draft not in (None, "none"):
                    raise
                fallback_cause = f"this model ({error})"
        self._stack.close()
        super().__init__(**self._base_options)
        self._warn_fallback(fallback_cause)

    @override
    def generate(self, *args: Any, **kwargs: Any) -> Generator[int, Any]:
        options = arguments.bind_arguments(BaseLlama.generate, *args, **kwargs)
        token_limit = self._token_limit
        fallback_causes = arguments.find_unsupported_in_generate(options)
        if self.cache:
            fallback_causes.append("set_cache")
        if self._needs_logprobs:
            fallback_causes.append("logprobs")
        self._clear_completion_state()
        if self._logits_all and arguments.reads_logits(options["stopping_criteria"]):
            fallback_causes.append("stopping_criteria with a draft_model")
        if self.engine and not fallback_causes:
            tokens = [*([] if options["reset"] else self._input_ids), *options["tokens"]]
            try:
                request = self._build_request(list(map(int, tokens)), token_limit, options)
            except UsageError as error:
                fallback_causes = [f"this call ({error})"]
            else:
                return (yield from self._stream_tokens(self.engine, request, options))
        if self.engine:
            if self._is_cache_stale and options["reset"]:
                self.reset()
            self._prepare_fallback(", ".join(fallback_causes))
        yield from super().generate(**options)

    @override
    def create_chat_completion(self, *args: Any, **kwargs: Any) -> Any:
        chat_arguments = arguments.bind_arguments(BaseLlama.create_chat_completion, *args, **kwargs)
        response_format = chat_arguments["response_format"] or {}
        if response_format.get("type") == "json_schema":
            schema = response_format["json_schema"].get("schema", {"type": "object"})
            chat_arguments["response_format"] = {"type": "json_object", "schema": schema}
        with self._set_chat_arguments(chat_arguments):
            response = super().create_chat_completion(**chat_arguments)
        if isinstance(response, Iterator):
            return self._stream_chat(response, chat_arguments)
        return response

    @property
    def scores(self) -> NDArray[np.single]:
        """A `draft_model` implies `logits_all`, and only the original keeps all logits."""
        if self._logits_all:
            self._prepare_fallback("scores")
        return self._score_buffer

    @scores.setter
    def scores(self, buffer: NDArray[np.single]) -> None:
        self._score_buffer = buffer

    @property
    @override
    def _scores(self) -> NDArray[np.single]:
        """Every completion with `stopping_criteria` reads this, so it must not load the weights."""
        return self._score_buffer[: self.n_tokens]

    @override
    def tokenize(self, text: bytes, add_bos: bool = True, special: bool = False) -> list[int]:
        return run_tokenizer(functools.partial(super().tokenize, text, add_bos, special), text)

    @override
    def detokenize(
        self, tokens: list[int], prev_tokens: list[int] | None = None, special: bool = False
    ) -> bytes:
        """A completion calls this on the whole output at each token, so pieces are cached."""
        if special or not self.engine or (len(tokens) and tokens[0] == self.token_bos()):
            return super().detokenize(tokens, prev_tokens, special)
        return b"".join(map(self._get_piece, tokens))

    @override
    def close(self) -> None:
        if self.engine:
            self.engine.close()
        super().close()

    @override
    def __getstate__(self) -> dict[str, Any]:
        return self._base_options | self._engine_options

    reset: Callable[[], None]
    eval = _wrap_with_fallback(BaseLlama.eval)
    sample = _wrap_with_fallback(BaseLlama.sample)
    save_state = _wrap_with_fallback(BaseLlama.save_state)
    load_state = _wrap_with_fallback(BaseLlama.load_state)
    n_embd = _wrap_with_fallback(BaseLlama.n_embd)
    ctx = property(_wrap_with_fallback(vars(BaseLlama)["ctx"].fget))
    model = property(_wrap_with_fallback(vars(BaseLlama)["model"].fget))

    @contextmanager
    def _set_chat_arguments(self, chat_arguments: Mapping[str, Any]) -> Iterator[None]:
        self._chat_arguments = chat_arguments
        try:
            yield
        finally:
            self._chat_arguments = None

    def _stream_chat(
        self, chunks: Iterator[Any], chat_arguments: Mapping[str, Any]
    ) -> Iterator[Any]:
        """Some handlers start their completions only while they are iterated."""
        while True:
            with self._set_chat_arguments(chat_arguments):
                chunk = next(chunks, None)
            if chunk is None:
                return
            yield chunk

    @override
    def _create_completion(self, prompt: str | list[int], **options: Any) -> Iterator[Any]:  # type: ignore[override]
        if grammar := options.get("grammar"):
            options["grammar"] = schemas.attach_schema(grammar, self._chat_arguments, prompt)
        return self._run_completion(prompt, options)

    def _run_completion(self, prompt: str | list[int], options: Mapping[str, Any]) -> Iterator[Any]:
        """The original's length error reads `ctx`, which would load the weights."""
        tokens = self.tokenize(prompt.encode(), special=True) if isinstance(prompt, str) else prompt
        if len(tokens) >= self._n_ctx:
            raise ValueError(
                f"Requested tokens ({len(tokens)}) exceed context window of {self._n_ctx}"
            )
        max_tokens = options.get("max_tokens") or 0
        # Past max_tokens, the original continues to the end of a UTF-8 character.
        self._token_limit = max_tokens + 4 if max_tokens > 0 else None
        self._needs_logprobs = options.get("logprobs") is not None
        try:
            yield from super()._create_completion(prompt, **options)
        finally:
            self._clear_completion_state()

    def _clear_completion_state(self) -> None:
        self._token_limit = None
        self._needs_logprobs = False

    def _load_engine(self, path: Path) -> None:
        metadata = read_metadata(path)
        options = self._base_options
        draft = self._engine_options["draft"]
        overrides: dict[str, Any] = {"vocab_only": True, "draft_model": None, "n_gpu_layers": 0}
        overrides["n_ctx"] = options["n_ctx"] or metadata.trained_context
        super().__init__(**options | overrides)
        self.draft_model = options["draft_model"]
        self._logits_all = self.draft_model is not None
        self.engine = Engine(
            Setup(
                path,
                find_stored_draft(metadata) if draft is None else draft,
                context=self._n_ctx,
                threads=options["n_threads"] if (options["n_threads"] or 0) > 0 else None,
                gpu_layers=max(options["n_gpu_layers"], -1),
                kernels=self._engine_options["kernels"],
            )
        )
        self._get_piece = functools.cache(self.engine.piece)
        self._is_vocab_only = True
        for notice in self.engine.notices if self.verbose else ():
            warnings.warn(f"localspec: {notice}", stacklevel=3)
        accept = self._engine_options["accept"]
        if rule_notice := get_rule_notice(accept, has_draft=self.engine.has_draft):
            warnings.warn(f"localspec: {rule_notice}", stacklevel=3)

    def _build_request(
        self, tokens: list[int], token_limit: int | None, options: Mapping[str, Any]
    ) -> Request:
        request = _FormRequest(
            tokens,
            token_limit,
            arguments.build_sampling(options, self._seed, self.last_n_tokens_size),
            self._engine_options["accept"],
            raw=True,
            penalize_prompt=False,
            form=schemas.build_form(options["grammar"]) if options["grammar"] else None,
        )
        return validate_request(request)

    def _stream_tokens(
        self, engine: Engine, request: Request, options: Mapping[str, Any]
    ) -> Generator[int, Sequence[int] | None]:
        """Like the original, continue past a stop token, and append tokens passed to `send`."""
        tokens: list[Any] = list(request.prompt)
        while True:
            self._streams.close()  # a caller may leave a stream unfinished
            self._is_cache_stale = True
            self.n_tokens = 0
            events = self._streams.enter_context(closing(engine.stream(request)))
            with closing(events):
                for event in events:
                    if not (isinstance(event, Piece) and event.token):
                        continue
                    token = event.token.id
                    self.input_ids[self.n_tokens : len(tokens)] = tokens[self.n_tokens :]
                    self._is_cache_stale = True
                    self.n_tokens = len(tokens)
                    criteria = options["stopping_criteria"]
                    if criteria and criteria(self._input_ids, self._scores[0]):
                        return
                    sent_tokens = yield token
                    tokens += [token, *(sent_tokens or ())]
                    if sent_tokens:
                        break
            if request.constraint:
                raise UsageError("generation with a grammar can't resume after an interruption")
            request = self._build_request(list(tokens), None, options)

    def _prepare_fallback(self, cause: str) -> None:
        """Load the base class's weights, and prefill the tokens that only the engine has cached."""
        if self._is_vocab_only:
            preserved = {name: getattr(self, name) for name in _PRESERVED_ATTRIBUTES}
            self._is_vocab_only = False
            self._stack.close()
            # With a draft_model alone, the original's `scores` overflows after n_batch tokens.
            options: dict[str, Any] = self._base_options | {"logits_all": self._logits_all}
            super().__init__(**options)
            vars(self).update(preserved)
            self._warn_fallback(cause)
        if self._is_cache_stale:
            tokens = self._input_ids.tolist()
            self._is_cache_stale = False
            self.reset()
            self.eval(tokens)

    def _warn_fallback(self, cause: str) -> None:
        message = f"localspec can't speed up {cause}, so it falls back to llama-cpp-python"
        warnings.warn(message, stacklevel=4)
