"""The effect of a quant or an acceptance rule on the answers."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass

from localspec.compare.cells.answers import GeneratedAnswer
from localspec.compare.grading import count_repeated_ngrams, find_first_divergence
from localspec.compare.results import AnswerDifference, AnswerMetrics, PositionBucket
from localspec.evaluation.statistics import (
    FRACTION,
    SIGNED,
    Bootstrap,
    Estimate,
    estimate_mean,
    estimate_proportion,
    estimate_ratio,
)

FIRST_BUCKET_SIZE = 8
"""Each later position bucket ends at twice the end of the previous one."""


@dataclass(frozen=True)
class GradedAnswer:
    answer: GeneratedAnswer
    is_correct: bool | None
    loss: list[float] | None


AnswersByPrompt = Mapping[int, GradedAnswer]


def summarize_answers(
    own: AnswersByPrompt, exact: AnswersByPrompt, reference: AnswersByPrompt
) -> AnswerMetrics | None:
    if not (graded := [own[prompt] for prompt in sorted(own)]):
        return None
    repeated_counts, ngram_counts = zip(
        *(count_repeated_ngrams(entry.answer.ids) for entry in graded), strict=True
    )
    return AnswerMetrics(
        prompts=len(graded),
        checked=sum(entry.is_correct is not None for entry in graded),
        cut_off=sum(entry.answer.finish_reason == "length" for entry in graded),
        relaxed=_estimate_relaxed_rate(graded, slice(None)),
        loss=_estimate_loss(graded, slice(None)),
        repetition=estimate_ratio(repeated_counts, ngram_counts, FRACTION),
        accuracy=estimate_accuracy(own),
        against_exact=_compare_answers(own, exact),
        against_reference=_compare_answers(own, reference),
        along=list(_build_position_buckets(graded, _list_divergences(own, reference))),
    )


def estimate_accuracy(graded: AnswersByPrompt) -> Estimate | None:
    return estimate_proportion(
        [entry.is_correct for entry in graded.values() if entry.is_correct is not None]
    )


def _estimate_relaxed_rate(graded: list[GradedAnswer], positions: slice) -> Estimate | None:
    tokens = [entry.answer.tokens[positions] for entry in graded]
    relaxed = [sum(token.relaxed for token in answer_tokens) for answer_tokens in tokens]
    return estimate_ratio(relaxed, list(map(len, tokens)), FRACTION)


def _estimate_loss(graded: list[GradedAnswer], positions: slice) -> Estimate | None:
    losses = [entry.loss[positions] for entry in graded if entry.loss]
    return estimate_ratio(list(map(sum, losses)), list(map(len, losses)))


def _pair_by_prompt(
    own: AnswersByPrompt, other: AnswersByPrompt
) -> list[tuple[GradedAnswer, GradedAnswer]]:
    return [(own[prompt], other[prompt]) for prompt in sorted(own.keys() & other.keys())]


def _list_divergences(own: AnswersByPrompt, other: AnswersByPrompt) -> list[int | None]:
    return [
        find_first_divergence(a.answer.ids, b.answer.ids) for a, b in _pair_by_prompt(own, other)
    ]


def _compare_answers(own: AnswersByPrompt, other: AnswersByPrompt) -> AnswerDifference:
    pairs = _pair_by_prompt(own, other)
    divergences = _list_divergences(own, other)
    added_loss = None
    if losses := [(a.loss, b.loss) for a, b in pairs if a.loss and b.loss]:
        bootstrap = Bootstrap(len(losses))
        own_loss, other_loss = (
            bootstrap.resample_ratio(list(map(sum, side)), list(map(len, side)))
            for side in zip(*losses, strict=True)
        )
        added_loss = bootstrap.build_estimate(own_loss - other_loss, SIGNED)
    return AnswerDifference(
        same=estimate_proportion([index is None for index in divergences]),
        first_divergence=estimate_mean([index + 1 for index in divergences if index is not None]),
        added_loss=added_loss,
        to_wrong=sum((a.is_correct, b.is_correct) == (False, True) for a, b in pairs),
        to_right=sum((a.is_correct, b.is_correct) == (True, False) for a, b in pairs),
    )


def _build_position_buckets(
    graded: list[GradedAnswer], divergences: list[int | None]
) -> Iterator[PositionBucket]:
    start = 0
    end = FIRST_BUCKET_SIZE
    while long_answers := [entry for entry in graded if len(entry.answer.tokens) > start]:
        positions = slice(start, end)
        diverged = estimate_proportion([index is not None and index < end for index in divergences])
        yield PositionBucket(
            start + 1,
            end,
            len(long_answers),
            _estimate_loss(long_answers, positions),
            _estimate_relaxed_rate(long_answers, positions),
            diverged,
        )
        start = end
        end = 2 * end
