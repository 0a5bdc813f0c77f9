"""Turns one sequence's generated tokens into text, reasoning and tool calls."""

from collections.abc import Sequence

from localspec.config.request import Request
from localspec.decoding.tokens import Token
from localspec.engine.outputs import FinishReason, Piece, Result
from localspec.prompting.detokenizer import Detokenizer
from localspec.prompting.output_format import OutputFormat
from localspec.prompting.tools.parser import ToolCallDelta, ToolCallParser


class OutputProcessor:
    def __init__(self, request: Request, output_format: OutputFormat, result: Result) -> None:
        """It accumulates the output in `result`."""
        self.finish_reason: FinishReason | None = None
        """Set once a stop token, a stop string or a tool call has ended the output."""
        self._token_decoder = output_format.token_decoder
        self._result = result
        syntax = output_format.syntax
        stop_strings = () if syntax else request.stop_strings
        self._detokenizer = Detokenizer(
            stop_strings, output_format.prompt_end, output_format.call_triggers
        )
        self._stop_filter = self._detokenizer
        self._call_reader = syntax and ToolCallParser(
            syntax,
            request.tools,
            required=request.tool_choice != "auto",
            constrained=output_format.constrains_calls,
            parallel=output_format.allows_parallel_calls,
        )
        if self._call_reader:
            # Stop strings don't apply inside a call, so they are matched after calls are removed.
            self._stop_filter = Detokenizer(request.stop_strings, None)
            result.tool_calls = self._call_reader.calls

    def process_token(self, token: Token) -> Piece:
        result = self._result
        result.tokens.append(token.id)
        result.stats.generated_tokens += 1
        result.stats.accepted += token.drafter is not None
        result.stats.relaxed += token.relaxed
        piece = self._create_piece(token, self._token_decoder.get_piece(token.id))
        if (
            token.id in self._token_decoder.vocabulary.stop_tokens
            or self._stop_filter.stopped
            or (self._call_reader and self._call_reader.finished)
        ):
            self.finish_reason = "tool_calls" if result.tool_calls else "stop"
        return piece

    def flush_text(self) -> Piece | None:
        """The output that was held back because it could have become a stop string or a marker."""
        if self._stop_filter.stopped:
            return None
        piece = self._create_piece(None, b"")
        return piece if piece.text or piece.reasoning or piece.calls else None

    def _create_piece(self, token: Token | None, data: bytes) -> Piece:
        text, reasoning = self._detokenizer.add_bytes(data, last=token is None)
        calls: Sequence[ToolCallDelta] = ()
        if self._call_reader:
            text, calls = self._call_reader.parse_chunk(text, last=token is None)
            text, _ = self._stop_filter.add_bytes(text.encode(), last=token is None)
        self._result.text += text
        self._result.reasoning += reasoning
        return Piece(token, text, reasoning, calls)
