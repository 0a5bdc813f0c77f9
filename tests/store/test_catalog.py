import pytest

from localspec import LocalspecError, ModelError, UsageError
from localspec.runtime.quantize import QUANTS
from localspec.store.catalog import read_catalog
from localspec.store.reference import parse_reference

USER_CATALOG = (
    '[models."My-Model"]\nsource = "me/model-GGUF"\nquant = "q5_k_m"\ndraft = "smollm2-135m"\n'
)


def test_every_catalog_entry_parses(home):
    for name in read_catalog():
        model = parse_reference(name)
        assert model.quant in QUANTS
        assert model.draft is None or model.draft.quant in QUANTS


@pytest.mark.parametrize(
    ("text", "source", "quant", "draft"),
    [
        ("smollm2-1.7b", "HuggingFaceTB/SmolLM2-1.7B-Instruct", "Q8_0", "smollm2-135m:Q8_0"),
        ("SmolLM2-1.7B:q4_0", "HuggingFaceTB/SmolLM2-1.7B-Instruct", "Q4_0", "smollm2-135m:IQ4_NL"),
        ("owner/repo:UD-Q4_K_XL", "owner/repo", "UD-Q4_K_XL", "None"),
        ("owner/repo", "owner/repo", None, "None"),
    ],
)
def test_reference_resolves_to_source_quant_and_draft(home, text, source, quant, draft):
    model = parse_reference(text)
    assert (model.source, model.quant, str(model.draft)) == (source, quant, draft)


@pytest.mark.parametrize(
    ("text", "error", "cause"),
    [
        ("smollm2-135m:Q9_9", UsageError, "unknown quantization 'Q9_9'"),
        ("smolm2-135m", UsageError, "did you mean smollm2-135m"),
        ("", UsageError, "not a file"),
        ("models/absent.gguf", ModelError, "no such model file"),
        ("~nobody-at-all/x.gguf", ModelError, "no such model file"),
        ("x" * 300 + ".gguf:Q4_0", ModelError, "no such model file"),
        ("~\0", UsageError, "not a valid model name"),
        ("../absent", ModelError, "no such model file"),
    ],
)
def test_invalid_reference_raises_with_its_cause(home, text, error, cause):
    with pytest.raises(error, match=cause):
        parse_reference(text)


@pytest.mark.parametrize(
    "content",
    [
        USER_CATALOG,
        "\ufeff" + USER_CATALOG,
        USER_CATALOG.replace("\n", "\r\n"),
        USER_CATALOG.replace("source", "Source"),
    ],
)
def test_user_catalog_loads_with_bom_crlf_or_capitalized_keys(home, content):
    (home / "models.toml").write_bytes(content.encode())
    model = parse_reference("my-model")
    assert (model.source, model.quant) == ("me/model-GGUF", "Q5_K_M")
    assert str(model.draft) == "smollm2-135m:Q8_0"


def test_relative_paths_resolve_against_the_catalog_directory(home):
    (home / "own.gguf").touch()
    (home / "models.toml").write_text('[models.own]\nsource = "own.gguf"\ndraft = "own"')
    assert parse_reference("own").source == parse_reference("own").draft.source == home / "own.gguf"


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ("format = 2", "format is 2"),
        ("[models.a\n", "line 1"),
        ('[a]\nsource = "x/y"', "separate table"),
        ('[models.a-1.5b]\nsource = "x/y"', "needs quotes"),
        ('[models.a]\nsauce = "x/y"', "'sauce'"),
        ("[models.a]\nsource = 3", "must be a quoted string"),
        ("[models.a]", "no source"),
        ('[models.a]\nsource = "C:\\Users\\a.gguf"', "single quotes"),
        ('[models.a]\nsource = "D:\\models\\a.gguf"', "single quotes"),
    ],
)
def test_invalid_catalog_raises_with_its_cause(home, content, cause):
    (home / "models.toml").write_text(content)
    with pytest.raises(LocalspecError, match=f"models.toml.*{cause}"):
        read_catalog()
