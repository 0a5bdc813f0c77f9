"""Generates answers with one quant: with plain decoding, and under each acceptance rule."""

from dataclasses import dataclass, replace
from time import perf_counter
from typing import override

import psutil

from localspec.compare.cells.executor import Cell, CellExecutor
from localspec.compare.grading import find_first_divergence
from localspec.compare.prompts import EvaluationPrompt
from localspec.config.request import Request
from localspec.config.sampling import Sampling
from localspec.decoding.tokens import Token
from localspec.engine.engine import Engine
from localspec.engine.outputs import Result, Stats
from localspec.evaluation.evaluator import HostInfo
from localspec.evaluation.model_set import ModelFile
from localspec.plugin import find_rule

PLAIN = "plain"

TYPICAL_ANSWER_LENGTH = 64


@dataclass(frozen=True)
class PromptOptions:
    """The options that turn a prompt into a request."""

    max_tokens: int
    raw: bool
    reasoning: bool | None

    def build_request(
        self, prompt: EvaluationPrompt, sampling: Sampling, rule: str = "exact"
    ) -> Request:
        """The seed depends on the prompt, and is the same for every quant and rule."""
        request = Request(
            "\n\n".join(m.content for m in prompt.messages) if self.raw else prompt.messages,
            self.max_tokens,
            replace(sampling, seed=(sampling.seed or 0) + prompt.number),
            raw=self.raw,
            reasoning=self.reasoning,
        )
        return replace(request, max_draft=0) if rule == PLAIN else replace(request, accept=rule)

    @property
    def typical_length(self) -> int:
        return min(self.max_tokens, TYPICAL_ANSWER_LENGTH)


@dataclass(frozen=True)
class GeneratedAnswer:
    prompt: int
    rule: str
    tokens: list[Token]
    pieces: list[str]
    """The text or reasoning that each token added."""
    text: str
    finish_reason: str
    stats: Stats
    logit_gap: float | None = None
    """If a text-preserving rule diverged from plain decoding: the logit of plain decoding's token
    minus that of this answer's token, at the first divergence."""

    @property
    def ids(self) -> list[int]:
        return [token.id for token in self.tokens]


@dataclass(frozen=True)
class GenerationRun:
    host: HostInfo
    kernels: str
    notices: list[str]
    load_seconds: float
    resident_bytes: int
    answers: list[GeneratedAnswer]


@dataclass(frozen=True, eq=False)
class AnswerCell(Cell[GenerationRun]):
    model: ModelFile
    draft: ModelFile | None
    sampling: Sampling
    options: PromptOptions
    rules: tuple[str, ...]
    prompts: tuple[EvaluationPrompt, ...]
    repeat: int | None
    """The index of the timing repetition. None if the cell is not timed."""
    outcome_type = GenerationRun

    @property
    @override
    def title(self) -> str:
        return f"{self.model.label} answers prompt {self.prompts[0].number} and on"

    @property
    def rules_to_run(self) -> list[str]:
        """An untimed cell skips text-preserving rules, whose answers equal plain decoding's."""
        timed = self.repeat is not None
        return [PLAIN, *(rule for rule in self.rules if timed or not preserves_text(rule))]

    @property
    @override
    def estimated_work(self) -> float:
        passes = len(self.rules_to_run) / 2 + (0 if self.repeat is None else 0.5)
        return passes * len(self.prompts) * self.options.typical_length * self.model.metadata.size

    @override
    def run_measurement(self, executor: CellExecutor) -> GenerationRun:
        process = psutil.Process()
        start_time = perf_counter()
        initial_rss = process.memory_info().rss
        rules = self.rules_to_run
        answers = []
        with executor.load_engine(self.model, self.draft) as engine:
            warm_up(engine)
            load_seconds = perf_counter() - start_time
            for index, prompt in enumerate(self.prompts):
                # Rotate the order, so that no rule always runs first.
                rotation = (prompt.number + (self.repeat or 0)) % len(rules)
                answers_by_rule = {
                    rule: self._generate_under_rule(engine, prompt, rule)
                    for rule in rules[rotation:] + rules[:rotation]
                }
                answers += [
                    self._add_logit_gap(
                        engine, prompt, answers_by_rule[rule], answers_by_rule[PLAIN]
                    )
                    for rule in rules
                ]
                executor.report_progress((index + 1) / len(self.prompts))
            resident_bytes = max(process.memory_info().rss - initial_rss, 0)
            notices = list(engine.notices)
            return GenerationRun(
                executor.host, engine.kernels, notices, load_seconds, resident_bytes, answers
            )

    def _generate_under_rule(
        self, engine: Engine, prompt: EvaluationPrompt, rule: str
    ) -> GeneratedAnswer:
        can_speculate = rule == PLAIN and self.repeat is None and engine.coverage.bit_exact
        request = self.options.build_request(
            prompt, self.sampling, "exact" if can_speculate else rule
        )
        return generate_answer(engine, request, prompt.number, rule)

    def _add_logit_gap(
        self,
        engine: Engine,
        prompt: EvaluationPrompt,
        generated: GeneratedAnswer,
        plain: GeneratedAnswer,
    ) -> GeneratedAnswer:
        if (
            not preserves_text(generated.rule)
            or (divergence_index := find_first_divergence(generated.ids, plain.ids)) is None
        ):
            return generated
        # Use plain decoding's batches, because these kernels' logits depend on the batch size.
        tokens = engine.encode(self.options.build_request(prompt, self.sampling))
        engine.forget()
        for length in range(divergence_index + 1):
            logits = engine.read(tokens + plain.ids[:length], len(tokens) + length - 1)[0]
        return replace(
            generated,
            logit_gap=float(
                logits[plain.ids[divergence_index]] - logits[generated.ids[divergence_index]]
            ),
        )


def preserves_text(rule: str) -> bool:
    return rule == PLAIN or find_rule(rule).keeps == "text"


def warm_up(engine: Engine) -> None:
    """Memory-mapped weights are paged in only on first use."""
    engine.generate(Request("1", 2, raw=True, max_draft=0))
    if engine.has_draft:
        engine.read([0], 0, draft=True)


def generate_answer(engine: Engine, request: Request, prompt: int, rule: str) -> GeneratedAnswer:
    """Generate from a cold start, as `localspec run` does: with no KV cache or learned state."""
    engine.forget()
    tokens = []
    pieces = []
    for event in engine.stream(request):
        if isinstance(event, Result):
            result = event
        elif event.token:
            tokens.append(event.token)
            pieces.append(event.reasoning + event.text)
        else:
            pieces[-1] += event.reasoning + event.text
    return GeneratedAnswer(
        prompt, rule, tokens, pieces, result.text, result.finish_reason, result.stats
    )
