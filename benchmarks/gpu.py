"""A SIMULATED GPU: real models decide acceptance, and an H100's latency table advances the clock.

The table is for an 8B Q4_K target and a 1B Q4_0 draft model. Python's own time is excluded.
"""

from collections.abc import Sequence
from contextlib import ExitStack
from statistics import geometric_mean, mean
from unittest.mock import patch

import numpy as np
from common import create_argument_parser, read_prompts

from localspec import Request, Sampling, Setup
from localspec.decoding import step
from localspec.decoding.planner import padding, search
from localspec.decoding.planner.adaptive import AdaptivePlanner
from localspec.decoding.sampling import Sampler
from localspec.decoding.state import DecodeState
from localspec.engine.loading import LoadedModels
from localspec.plugin import DraftModel, find_drafters, find_rule
from localspec.system.progress import ignore_progress

BATCH_SIZES = 1, 4, 8, 16, 24, 32
TARGET_MILLISECONDS = (3.9, 3.6, 3.9, 4.7, 5.8, 9.5), (5.7, 5.2, 5.5, 6.4, 7.5, 11.9)
"""For each batch size: with the shape of the previous batch, and with another."""
DRAFT_MILLISECONDS = (1.2, 1.7, 1.8, 2.2, 2.7, 4.5), (2.5, 2.6, 2.8, 3.2, 3.8, 6.0)
"""Past four rows these are not measured, but scaled as the target's."""
DRAFT_COST = 0.16
"""The planner's initial estimate, which it would derive from the sizes of the files."""

CONFIGURATIONS = {
    "lookup and recycling, never padded": {"uses_draft": False, "pads": False},
    "lookup and recycling": {"uses_draft": False, "pads": True},
    "with the draft model, never padded": {"uses_draft": True, "pads": False},
    "with the draft model": {"uses_draft": True, "pads": True},
}


class SimulatedClock:
    now = 0.0


class SimulatedRunner:
    """Wraps a runner, so that its forward passes advance the clock."""

    def __init__(self, runner, milliseconds: Sequence[Sequence[float]]) -> None:
        self.passes = []
        self._runner = runner
        self._milliseconds = milliseconds

    def __getattr__(self, name: str):
        return getattr(self._runner, name)

    def score(self, tokens, paths, padded_size=0):
        previous_shape = self.shape
        logits = self._runner.score(tokens, paths, padded_size)
        row_count, reshaped = self.shape.row_count, self.shape != previous_shape
        self.passes.append((row_count, reshaped))
        SimulatedClock.now += np.interp(row_count, BATCH_SIZES, self._milliseconds[reshaped]) / 1000
        return logits


def simulate_answer(
    models: LoadedModels, prompt: list[int], max_tokens: int, *, uses_draft: bool, pads: bool
) -> list[float]:
    """Tokens per second, tokens and rows per pass, and the share of passes that changed shape."""
    target = SimulatedRunner(models.target, TARGET_MILLISECONDS)
    draft = SimulatedRunner(models.get_draft_scorer(), DRAFT_MILLISECONDS)
    draft_model = DraftModel(padding.PaddedScorer(draft) if pads else draft, DRAFT_COST)
    planner = AdaptivePlanner(
        target, find_drafters(draft_model if uses_draft else None), tuned=False
    )
    if not pads:
        planner.padding = padding.NoPaddingPolicy(planner.padding.latency, target.shape)
    stop_tokens = models.target.model.vocabulary.stop_tokens
    sampler = Sampler(Sampling(temp=0))
    state = DecodeState(list(prompt), max_tokens, sampler, find_rule("exact"), stop_tokens)
    step.run_prefill_step(target, planner, state)
    start, token_counts = SimulatedClock.now, []
    while not state.is_finished:
        token_counts.append(len(step.run_speculative_step(target, planner, state).tokens))
    rate = sum(token_counts) / (SimulatedClock.now - start)
    return [rate, mean(token_counts), *np.mean(target.passes[1:], axis=0)]


def main() -> None:
    argument_parser = create_argument_parser(__doc__, per_task=1)
    argument_parser.add_argument("--model", default="smollm2-1.7b:Q4_K_M")
    arguments = argument_parser.parse_args()
    models = LoadedModels(Setup(arguments.model), ignore_progress)
    results = {name: [] for name in CONFIGURATIONS}
    with ExitStack() as stack:
        for module in (step, search, padding):
            stack.enter_context(patch.object(module, "perf_counter", lambda: SimulatedClock.now))
        for _, text in read_prompts(arguments.prompts, arguments.per_task):
            prompt = models.encode_prompt(Request(text))
            for name, options in CONFIGURATIONS.items():
                results[name].append(simulate_answer(models, prompt, arguments.tokens, **options))
    print("| Simulated | Tokens/s | Of plain | Tokens a pass | Rows a pass | Changes of shape |")
    for name, answers in results.items():
        rate = geometric_mean(answer[0] for answer in answers)
        _, token_count, row_count, reshaped_share = np.mean(answers, 0)
        speedup = rate * TARGET_MILLISECONDS[0][0] / 1000
        print(
            f"| {name} | {rate:.0f} | {speedup:.2f}x | {token_count:.1f} | {row_count:.1f} "
            f"| {reshaped_share:.0%} |"
        )


if __name__ == "__main__":
    main()
