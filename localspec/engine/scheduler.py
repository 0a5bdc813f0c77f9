"""The scheduler: it admits one sequence at a time, and decides which step runs next."""

from functools import partial
from threading import Event

from localspec.decoding.planner.adaptive import AdaptivePlanner
from localspec.decoding.planner.planner import DeterministicPlanner, DraftPlanner
from localspec.decoding.step import run_prefill_step, run_speculative_step
from localspec.engine.loading import LoadedModels
from localspec.engine.outputs import Piece, Result
from localspec.engine.sequence import Sequence
from localspec.errors import LocalspecError
from localspec.system.progress import Progress


class PrefillCancelled(Exception):
    """Raised between two batches of a prefill, to end the sequence."""


class Scheduler:
    def __init__(self, models: LoadedModels, progress: Progress) -> None:
        self.running: Sequence | None = None
        self._models = models
        self._progress = progress
        self._adaptive_planner: AdaptivePlanner | None = None
        self._planner: DraftPlanner
        """The planner of the running sequence."""

    def require_idle(self) -> None:
        if self.running:
            raise LocalspecError("the engine is still answering; finish or close that stream first")

    def admit_sequence(self, sequence: Sequence) -> None:
        """Make `sequence` the running one, with the cached prefix that it may reuse."""
        self.require_idle()
        self.running = sequence
        request, state, target = sequence.request, sequence.state, self._models.target
        depends_on_draft = state.rule.keeps != "text"
        for runner in self._models.runners:
            # Without bit-exact kernels, a cached prefix depends on how an earlier request was
            # batched. It could then change the draft, and so the text of a seeded request.
            must_repeat = depends_on_draft and request.repeatable and not runner.coverage.bit_exact
            if must_repeat or not request.cache_prompt:
                runner.clear_cache()
            runner.on_prefill_batch = partial(_report_prefill, self._progress, sequence.cancel)
        self._planner = self._select_planner(deterministic=depends_on_draft)
        sequence.result.stats.cached_tokens = state.prompt_length - target.unread(state.tokens)

    def run_step(self) -> list[Piece | Result]:
        """Advance the running sequence by one forward pass of the target, or finish it."""
        assert self.running
        sequence, state = self.running, self.running.state
        if sequence.cancel.is_set() and not state.needs_prefill:
            return sequence.finish_generation("cancelled")
        if state.is_finished:
            return sequence.finish_generation("length")
        run_step = run_prefill_step if state.needs_prefill else run_speculative_step
        try:
            return sequence.append_step(run_step(self._models.target, self._planner, state))
        except PrefillCancelled:
            return sequence.finish_generation("cancelled")
        except BaseException:
            self.reset_planner()  # a drafter may have been interrupted during an update
            raise

    def reset_planner(self) -> None:
        """Discard the estimates and the drafters' tables from earlier requests."""
        self._adaptive_planner = None

    def _select_planner(self, *, deterministic: bool) -> DraftPlanner:
        models, target = self._models, self._models.target
        if deterministic:
            drafters = models.create_drafters(allow_padding=False)
            return DeterministicPlanner(target, drafters, target.max_chain_length)
        self._adaptive_planner = self._adaptive_planner or AdaptivePlanner(
            target,
            models.create_drafters(allow_padding=True),
            target.max_chain_length,
            tuned=target.coverage.bit_exact,
            knee=target.coverage.knee,
        )
        return self._adaptive_planner


def _report_prefill(progress: Progress, cancel: Event, fraction_done: float) -> None:
    if cancel.is_set():
        raise PrefillCancelled
    progress("Reading the prompt", fraction_done)
