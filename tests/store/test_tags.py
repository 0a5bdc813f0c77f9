import random

import pytest

from localspec import LocalspecError, UsageError
from localspec.store import tags
from localspec.store.catalog import read_catalog, split_quant
from localspec.store.fetch import locate_model
from localspec.store.reference import parse_reference


@pytest.mark.parametrize(
    ("file", "quant"),
    [
        ("net-Q4_K_M-imatrix.gguf", "Q4_K_M"),
        ("net-Q4_K_M_imatrix.gguf", "Q4_K_M"),
        ("net-imatrix-IQ4_XS.gguf", "IQ4_XS"),
        ("imatrix/net.q4_0.gguf", "Q4_0"),
        ("Q8_0/net.gguf", "Q8_0"),
        ("net-fp16.gguf", "F16"),
        ("my net.gguf", "MY_NET"),
        ("imatrix.gguf", None),
        ("imatrix_unsloth.gguf", None),
        ("imatrix-net-Q8_0.gguf", None),
        ("net.imatrix.gguf", None),
        ("net-BF16-imatrix.gguf", None),
        ("mmproj-net-Q8_0.gguf", None),
        ("mtp-net-Q4_0-imatrix.gguf", None),
    ],
)
def test_auxiliary_files_are_not_listed_as_models(file, quant):
    assert [model.quant for model in tags.list_models([file])] == ([quant] if quant else [])


def test_sharded_and_unsharded_copies_are_one_model():
    shards = tuple(f"Q8_0/net-Q8_0-0000{number}-of-00002.gguf" for number in (1, 2))
    assert [model.files for model in tags.list_models(shards)] == [shards]
    assert [m.files for m in tags.list_models([*shards, "net-Q8_0.gguf"])] == [("net-Q8_0.gguf",)]


def test_every_model_is_selected_by_its_listed_tag():
    rng = random.Random(0)
    files = [
        f"{directory}{name}{quant}.gguf"
        for directory in ("", "old/", "v1.1 final/")
        for name in ("net-1b", "net-1.5b", "net-12b", "模型")
        for quant in ("", "-Q4_K_M", "-UD-Q4_K_M", ".f16", "-Q4_K_M-imatrix")
    ]
    for _ in range(100):
        sample = rng.sample(files, 6)
        models = tags.list_models(sample)
        parsed_tags = [split_quant(f"own/model:{tag}")[1] for tag in tags.list_tags(models)]
        selected = [tags.select_model(models, tag, "own/model").files[0] for tag in parsed_tags]
        assert sorted(selected) == sorted(sample)


def test_the_source_of_a_quant_must_be_unambiguous():
    models = tags.list_models(["a-F16.gguf", "a-F32.gguf", "b-BF16.gguf"])
    with pytest.raises(UsageError, match=r"a-Q4_0\.gguf or b-Q4_0\.gguf"):
        tags.select_unquantized(models, "Q4_0", "own/model")
    assert tags.select_unquantized(models, "A-Q4_0", "own/model").files == ("a-F32.gguf",)


def test_a_catalog_name_takes_a_file_name_as_its_tag(home):
    assert parse_reference("qwen3-8b:Qwen3-8B-Q6_K.gguf").quant == "QWEN3-8B-Q6_K"


def test_format_1_store_resolves_a_shared_quant_to_its_stored_file(home):
    (path := home / "models/v1/own/model/Q4_K_M/net-1b-Q4_K_M.gguf").parent.mkdir(parents=True)
    path.touch()
    assert (
        locate_model(parse_reference("own/model"))
        == locate_model(parse_reference("own/model:Q4_K_M"))
        == path
    )


def test_unreadable_catalog_raises_instead_of_being_skipped(home):
    (home / "models.toml").symlink_to("models.toml")
    with pytest.raises(LocalspecError, match=r"can't read .*models\.toml"):
        read_catalog()
