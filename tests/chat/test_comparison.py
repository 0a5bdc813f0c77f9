from localspec.chat.comparison import find_divergence
from localspec.chat.conversation import GenerationInfo, TokenInfo, Turn


def build_answer(finish, *texts):
    tokens = tuple(TokenInfo(0, text, "target", False, 1.0, 1, None, None) for text in texts)
    return Turn(
        "assistant", marks=tokens, run=GenerationInfo("", "", False, 0, 0, 0, finish=finish)
    )


def test_divergence_is_by_text_and_independent_of_tokenization():
    assert find_divergence(
        build_answer("stop", "a", "b", "c"), build_answer("stop", "ab", "d")
    ) == (2, 1)
    assert (
        find_divergence(build_answer("stop", "a", "b", ""), build_answer("stop", "ab", "")) is None
    )
    assert find_divergence(build_answer("stop", "a", ""), build_answer("stop", "a", "b", "")) == (
        1,
        1,
    )
    assert find_divergence(build_answer("stop", "a", "b", ""), build_answer(None, "a")) is None
