"""Expands a grid into cells, and validates the inputs before any cell runs."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from localspec.compare import divergence
from localspec.compare.cells.answer_loss import AnswerLossCell
from localspec.compare.cells.answers import PLAIN, AnswerCell, PromptOptions, preserves_text
from localspec.compare.cells.executor import PREFILL_COST_RATIO, Cell
from localspec.compare.cells.reference_logits import Chunk
from localspec.compare.cells.temperature import TemperatureCell
from localspec.compare.cells.text import TextCell
from localspec.compare.cells.tools import ToolCell, ToolVariant
from localspec.compare.grid import Grid
from localspec.compare.prompts import EvaluationPrompt, read_prompts
from localspec.engine.loading import list_setup_notices
from localspec.engine.memory import (
    get_free_memory,
    get_initial_cache_size,
    require_memory,
    round_cell_count,
)
from localspec.errors import LocalspecError
from localspec.evaluation.model_set import ModelFile, ModelSet
from localspec.evaluation.tool_metrics import read_tool_cases
from localspec.plugin import get_rule_notice
from localspec.prompting.encoder import MAX_CHARACTERS_PER_TOKEN, encode_prompt
from localspec.prompting.template import ChatTemplate, load_chat_template
from localspec.store.tags import UNQUANTIZED
from localspec.system.files import read_text
from localspec.system.progress import Progress

BUILTIN_DIRECTORY = Path(__file__).parent / "builtin"

CHUNKS_PER_CELL = 16
"""This many chunks share one reference pass, which bounds the scratch space."""

PROMPTS_PER_TIMED_CELL = 4
"""Prompts per model load. Quants alternate often, so that they are timed under the same load."""
PROMPTS_PER_UNTIMED_CELL = 16
DEFAULT_SWEEP_PROMPT_COUNT = 4
"""This and DEFAULT_SWEEP_TOKEN_COUNT limit the sweep when --temp is not set."""
DEFAULT_SWEEP_TOKEN_COUNT = 40

type CellGroup = list[Cell[Any]]
"""Cells that run consecutively on one host, because they share work or their timings are paired."""


class ComparisonPlan:
    def __init__(self, grid: Grid, progress: Progress, *, remote: bool = False) -> None:
        """`remote` skips the memory check, because other hosts will run the cells."""
        self.grid = grid
        self.prompt_options = PromptOptions(grid.max_tokens, grid.raw, grid.reasoning)
        source = grid.text or BUILTIN_DIRECTORY / "text.txt"
        text = read_text(source, str(source))
        prompts = _sample_evenly(
            read_prompts(grid.prompts or BUILTIN_DIRECTORY / "prompts.jsonl"), grid.max_prompts
        )
        self.prompts = prompts if grid.measured_parts & {"answers", "speed"} else []
        cases = read_tool_cases(grid.requests) if "tools" in grid.measured_parts else []
        self._cases = _sample_evenly(cases, grid.max_prompts)
        self.models = models = ModelSet(
            grid.setup,
            progress,
            quants=grid.quants,
            drafts=grid.drafts,
            reference=grid.reference,
            prefer_original=grid.measured_parts != {"speed"},
        )

        with load_chat_template(models.reference.metadata.path) as template:
            self.chunks = (
                self._split_text(text, source, template) if "text" in grid.measured_parts else []
            )
            self._prompt_tokens = {
                p.number: self._encode_prompt(p, template, self.prompt_options)
                for p in self.prompts
            }
            auto_options = replace(self.prompt_options, reasoning=None)
            uses_reasoning = any(
                self._encode_prompt(p, template, auto_options) != self._prompt_tokens[p.number]
                for p in self.prompts[:1]
            )
        self.reasoning = grid.reasoning if uses_reasoning else None
        if not remote:
            self._require_memory()
        self.groups = [
            *self._build_text_groups(),
            *self._build_answer_groups(),
            *self._build_sweep_groups(),
            *self._build_tool_groups(),
        ]

    @property
    def notices(self) -> list[str]:
        reference = self.models.reference
        notices = [*self.models.notices, *list_setup_notices(self.grid.setup, reference.metadata)]
        if self.grid.measured_parts != {"text"}:
            drafts = {draft for drafts in self.models.drafts.values() for draft in drafts}
            has_draft = all(map(_can_draft, drafts))
            rule_notices = (get_rule_notice(rule, has_draft=has_draft) for rule in self.grid.rules)
            notices += filter(None, rule_notices)
        if reference.metadata.quant in UNQUANTIZED or self.grid.measured_parts == {"speed"}:
            return notices
        hint = "for the whole loss, give --reference an F16 or BF16 model"
        return [*notices, f"the reference, {reference.label}, is quantized too; {hint}"]

    def get_rules(self, draft: ModelFile | None) -> tuple[str, ...]:
        """The grid's rules that have an effect with `draft`. The others act as `exact`."""
        has_draft = _can_draft(draft)
        rules = (r for r in self.grid.rules if not get_rule_notice(r, has_draft=has_draft))
        return tuple(rules) or ("exact",)

    def get_context_size(self, model: ModelFile) -> int:
        """-c, or else the initial KV cache size, grown to fit the longest prompt and answer."""
        max_length = max(map(len, self._prompt_tokens.values()), default=0) + self.grid.max_tokens
        required_size = round_cell_count(max_length, model.metadata.trained_context)
        return self.grid.setup.context or max(get_initial_cache_size(model.metadata), required_size)

    def build_loss_groups(self, outcomes: Mapping[Cell[Any], Any]) -> list[CellGroup]:
        """The cells that score the generated answers. Duplicate answers are scored once."""
        if "answers" not in self.grid.measured_parts:
            return []
        answers: dict[int, set[tuple[tuple[int, ...], tuple[int, ...]]]] = {}
        for cell, run in outcomes.items():
            if not isinstance(cell, AnswerCell) or cell.repeat:
                continue
            for answer in run.answers:
                if answer.rule == PLAIN or not preserves_text(answer.rule):
                    token_pair = self.pair_with_prompt(answer.prompt, answer.ids)
                    answers.setdefault(answer.prompt, set()).add(token_pair)
        return [
            [AnswerLossCell(self.models.reference, tuple(sorted(set().union(*batch))))]
            for batch in _split_batches(
                [answers[p.number] for p in self.prompts], PROMPTS_PER_UNTIMED_CELL // 2
            )
        ]

    @property
    def estimated_loss_work(self) -> float:
        """The estimated work of the cells that `build_loss_groups` will return."""
        if "answers" not in self.grid.measured_parts:
            return 0
        rule_count = sum(len(self.get_rules(drafts[0])) for drafts in self.models.drafts.values())
        rows = rule_count * len(self.grid.samplings) + 1
        tokens = rows * len(self.prompts) * self.prompt_options.typical_length
        return PREFILL_COST_RATIO * tokens * self.models.reference.metadata.size

    def pair_with_prompt(
        self, prompt: int, answer: Sequence[int]
    ) -> tuple[tuple[int, ...], tuple[int, ...]]:
        """The tokens of prompt number `prompt`, paired with `answer`."""
        return self._prompt_tokens[prompt], tuple(answer)

    def _build_text_groups(self) -> Iterator[CellGroup]:
        reference = self.models.reference
        models = dict.fromkeys([reference, *self.models.quants])
        for group_index, chunks in enumerate(_split_batches(self.chunks, CHUNKS_PER_CELL)):
            yield [
                TextCell(model, reference, chunks, group_index * CHUNKS_PER_CELL)
                for model in models
            ]

    def _build_answer_groups(self) -> Iterator[CellGroup]:
        grid = self.grid
        models = self.models
        timed = "speed" in self.grid.measured_parts
        setups = [
            (quant, draft, sampling, self.prompt_options, self.get_rules(draft))
            for sampling in grid.samplings
            for quant, drafts in models.drafts.items()
            for draft in drafts
        ]
        batches = _split_batches(
            self.prompts, PROMPTS_PER_TIMED_CELL if timed else PROMPTS_PER_UNTIMED_CELL
        )
        repeats: Sequence[int | None] = range(grid.repeats) if timed else [None]
        for repeat in repeats:
            for round_index, prompts in enumerate(batches, repeat or 0):
                order = setups[:: -1 if round_index % 2 else 1]
                yield [AnswerCell(*setup, prompts, repeat) for setup in order]
        if "answers" in grid.measured_parts and models.reference not in models.quants:
            model = models.reference
            draft = models.drafts[models.quants[0]][0]
            for prompts in _split_batches(self.prompts, PROMPTS_PER_UNTIMED_CELL):
                for sampling in grid.samplings:
                    yield [
                        AnswerCell(model, draft, sampling, self.prompt_options, (), prompts, None)
                    ]

    def _build_sweep_groups(self) -> Iterator[CellGroup]:
        """Uses the first quantized model. The default sweep prefers open-ended prompts."""
        model = min(self.models.quants, key=lambda quant: quant.metadata.quant in UNQUANTIZED)
        draft = next(filter(None, self.models.drafts[model]), None)
        options = self.prompt_options
        prompts = self.prompts
        sweep = tuple(self.grid.sweep_samplings)
        if not self.grid.temps:
            options = replace(
                options, max_tokens=min(options.max_tokens, DEFAULT_SWEEP_TOKEN_COUNT)
            )
            prompts = sorted(prompts, key=lambda prompt: bool(prompt.expected))[
                :DEFAULT_SWEEP_PROMPT_COUNT
            ]
        for prompt in prompts if sweep else ():
            yield [TemperatureCell(model, draft, sweep, options, prompt)]

    def _build_tool_groups(self) -> Iterator[CellGroup]:
        """The reference runs twice, with seeds that no row uses, to measure the noise floor."""
        models = self.models
        seed = self.grid.sampling.seed or 0
        count = len(self._cases)
        reference_variants = tuple(
            ToolVariant("exact", False, seed + run * count) for run in (1, 2)
        )
        for cases in _split_batches(self._cases, PROMPTS_PER_UNTIMED_CELL):
            yield [
                ToolCell(
                    models.reference,
                    models.drafts[models.quants[0]][0],
                    reference_variants,
                    cases,
                    is_noise_floor=True,
                )
            ]
            for quant, drafts in models.drafts.items():
                rules = self.get_rules(drafts[0])
                variants = tuple(
                    ToolVariant(rule, constrained, seed)
                    for rule in rules
                    for constrained in (True, False)
                )
                yield [ToolCell(quant, drafts[0], variants, cases)]

    def _split_text(self, text: str, source: Path, template: ChatTemplate) -> list[Chunk]:
        if max_count := self.grid.chunks:
            text = text[: (max_count + 1) * divergence.CHUNK_SIZE * MAX_CHARACTERS_PER_TOKEN]
        if not (chunks := divergence.split_into_chunks(text, template.vocabulary)[:max_count]):
            raise LocalspecError(
                f"{source} is too short: a chunk needs {divergence.CHUNK_SIZE} tokens"
            )
        return chunks

    def _encode_prompt(
        self, prompt: EvaluationPrompt, template: ChatTemplate, options: PromptOptions
    ) -> tuple[int, ...]:
        metadata = self.models.reference.metadata
        limit = (
            self.grid.setup.context or metadata.trained_context or get_initial_cache_size(metadata)
        )
        request = options.build_request(prompt, self.grid.sampling)
        try:
            return tuple(encode_prompt(request, template, limit, metadata.trained_context))
        except LocalspecError as error:
            location = f"{self.grid.prompts}, line {prompt.line}: " if self.grid.prompts else ""
            raise type(error)(f"{location}{error}") from error

    def _require_memory(self) -> None:
        free_memory = get_free_memory(with_gpus=any(self.grid.setup.gpu_layer_counts))
        for model in (*self.models.quants, self.models.reference):
            context = self.get_context_size(model) if self.prompts else divergence.CHUNK_SIZE
            for draft in self.models.drafts.get(model, [None]):
                try:
                    require_memory([m.metadata for m in (model, draft) if m], context, free_memory)
                except LocalspecError as error:
                    raise type(error)(f"{model.label}: {error}") from error


def _can_draft(draft: ModelFile | None) -> bool:
    """The engine unloads a draft model that has a recurrent state."""
    return draft is not None and not draft.metadata.state_bytes


def _sample_evenly[Item](items: list[Item], max_count: int | None) -> list[Item]:
    """Evenly spaced, because prompt files are often sorted by category."""
    count = min(max_count or len(items), len(items))
    return [items[index * len(items) // count] for index in range(count)]


def _split_batches[Item](items: Sequence[Item], size: int) -> list[tuple[Item, ...]]:
    return [tuple(items[start : start + size]) for start in range(0, len(items), size)]
