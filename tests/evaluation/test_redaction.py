import random

import pytest

from localspec.evaluation.redaction import shorten_paths


@pytest.mark.parametrize(
    "labels",
    [
        {"/home/me/a.gguf": "a.gguf", "owner/repo:Q4_0": "owner/repo:Q4_0"},
        {"/home/me/a/m.gguf": "a/m.gguf", "/home/me/b/m.gguf": "b/m.gguf"},
        {"/a/home/me/m.gguf": "a/m.gguf", "/b/home/me/m.gguf": "b/m.gguf"},
        {"/m.gguf": "m.gguf", "/a/m.gguf": "a/m.gguf"},
        {r"C:\me\m.gguf": "C/m.gguf", r"D:\me\m.gguf": "D/m.gguf"},
    ],
)
def test_a_label_keeps_only_the_distinguishing_directories(labels):
    assert shorten_paths(labels) == labels


def test_labels_are_distinct_and_relative():
    rng = random.Random(0)
    for _ in range(300):
        paths = {"/" + "/".join(rng.choices("ab", k=rng.randint(1, 4))) for _ in range(6)}
        labels = set(shorten_paths(paths).values())
        assert len(labels) == len(paths)
        assert not any(label.startswith("/") for label in labels)
