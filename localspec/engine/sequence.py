"""A sequence: one request, with all the state that it has while it runs."""

import threading
from time import perf_counter

from localspec.config.request import Request
from localspec.decoding.grammar import GrammarState
from localspec.decoding.sampling import Sampler
from localspec.decoding.state import DecodeState
from localspec.decoding.step import StepOutput
from localspec.engine.loading import LoadedModels
from localspec.engine.output_processor import OutputProcessor
from localspec.engine.outputs import FinishReason, Piece, Result, Stats
from localspec.plugin import find_rule
from localspec.prompting.output_format import OutputFormat


class Sequence:
    def __init__(self, request: Request, models: LoadedModels, cancel: threading.Event) -> None:
        self.request = request
        self.cancel = cancel
        self.is_finished = False
        prompt = models.encode_prompt(request)
        self._phase_start = perf_counter()
        """When the prefill started and, after the first token, when decoding started."""

        model = models.target.model
        sampling = request.sampling.resolve_defaults(model.metadata.sampling_defaults)
        sampling = sampling.resolve_seed()
        output_format = OutputFormat(request, models.template, prompt)
        matcher = models.compile_grammar(output_format)
        free_count = models.max_context - len(prompt)
        max_tokens = free_count if request.max_tokens is None else request.max_tokens
        self.state = DecodeState(
            tokens=prompt,
            max_tokens=min(max_tokens, free_count),
            sampler=Sampler(
                sampling,
                grammar=GrammarState(matcher, len(prompt)) if matcher else None,
                logit_bias=request.logit_bias,
                penalty_start=0 if request.penalize_prompt else len(prompt),
            ),
            rule=find_rule(request.accept),
            stop_tokens=model.vocabulary.stop_tokens,
            max_draft=request.max_draft,
            top_logprob_count=request.rivals if request.odds else None,
        )
        self.result = Result(
            seed=self.state.sampler.seed,
            bit_exact=models.target.coverage.bit_exact,
            stats=Stats(prompt_tokens=len(prompt)),
        )
        self._output = OutputProcessor(request, output_format, self.result)

    def append_step(self, step: StepOutput) -> list[Piece | Result]:
        """The events for the tokens of `step`. Tokens after a stop string are discarded."""
        self._record_step(step)
        events: list[Piece | Result] = []
        for token in step.tokens:
            events.append(self._output.process_token(token))
            if reason := self._output.finish_reason:
                return events + self.finish_generation(reason)
        return events

    def finish_generation(self, reason: FinishReason) -> list[Piece | Result]:
        """The last events: any text that was held back, then the Result."""
        self.is_finished = True
        self.result.finish_reason = reason
        remainder = self._output.flush_text()
        return [remainder, self.result] if remainder else [self.result]

    def _record_step(self, step: StepOutput) -> None:
        stats, now = self.result.stats, perf_counter()
        if stats.target_passes:
            stats.decode_seconds = now - self._phase_start
        else:
            stats.prompt_seconds = now - self._phase_start
            self._phase_start = now
        stats.target_passes += 1
        stats.drafted += step.draft_token_count
        stats.draft_depth += step.draft_depth
        stats.draft_seconds += step.draft_seconds
