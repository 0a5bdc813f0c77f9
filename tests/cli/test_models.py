"""`localspec models`, with the real hub client and a mock hub."""

import json
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

import tiny
from localspec.runtime.metadata import read_metadata


def pull_model(cli, name):
    process = cli("models", "pull", name)
    assert (process.returncode, process.stderr) == (0, "")
    return Path(process.stdout.removesuffix("\n"))


def list_stored_quants(cli):
    models = json.loads(cli("models", "list", "--json").stdout)["models"]
    return {model["name"]: model["stored"] for model in models if model["bytes"]}


def test_pull_list_and_remove(hub, cli, refused, monkeypatch):
    assert pull_model(cli, "own/model:Q8_0").read_bytes() == hub.files["tiny.q8_0.gguf"]
    assert pull_model(cli, "own/model:ud-q4_k_xl").name == "tiny-UD-Q4_K_XL.gguf"
    assert "choose Q8_0, UD-Q4_K_XL" in refused(2, "models", "pull", "own/model:Q4_K")
    assert list_stored_quants(cli) == {"own/model": ["Q8_0", "UD-Q4_K_XL"]}

    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    assert cli("run", "-hf", "own/model:Q8_0", "-n", 3, "hi").returncode == 0
    assert cli("models", "remove", "own/model:Q8_0").returncode == 0
    assert "can't download own/model" in refused(1, "models", "pull", "own/model:Q8_0")
    assert list_stored_quants(cli) == {"own/model": ["UD-Q4_K_XL"]}
    assert cli("models", "remove", "own/model").returncode == 0
    assert list_stored_quants(cli) == {}
    assert "not in the store" in refused(1, "models", "remove", "own/model")


def test_tags_resolve_as_in_llama_cpp(hub, cli, refused, monkeypatch):
    auxiliary_files = ("MTP/tiny-BF16.gguf", "dspark-Q8_0.gguf", "tiny.Q6_K.gguf.part1of2")
    hub.files |= dict.fromkeys(auxiliary_files, b"no model") | {
        "a-q4.gguf": hub.files["tiny.q8_0.gguf"]
    }
    assert pull_model(cli, "own/model:Q4_K_XL") == pull_model(cli, "own/model:UD-Q4_K_XL")
    hub.files |= dict.fromkeys(("a-UD-Q5_0.gguf", "a-Q5_0.gguf"), hub.files["a-q4.gguf"])
    assert pull_model(cli, "own/model:UD-Q5_0") != pull_model(cli, "own/model:Q5_0")
    assert pull_model(cli, "own/model:q4").name == "a-q4.gguf"
    assert "only in parts" in refused(1, "models", "pull", "own/model:Q6_K")
    assert pull_model(cli, "own/model").name == "tiny.q8_0.gguf"
    assert not [path for path in hub.requested_paths if "own/model" not in path]
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    assert pull_model(cli, "own/model").name == "tiny.q8_0.gguf"


def test_missing_quant_is_quantized_from_the_unquantized_file(hub, cli, tiny_model):
    hub.files["tiny-f16.gguf"] = tiny_model(quant="F16").read_bytes()
    for quant in ("Q5_0", "Q6_K"):
        assert quant in read_metadata(pull_model(cli, f"own/model:{quant}")).weight_bytes
    assert hub.downloads == ["tiny-f16.gguf"]
    assert pull_model(cli, "own/model:Q8_0").read_bytes() == hub.files["tiny.q8_0.gguf"]


def test_quant_is_built_from_the_source_file_and_not_a_stored_one(home, cli, tiny_model):
    pull_model(cli, f"{tiny_model(quant='F32')}:BF16")
    quantized = pull_model(cli, f"{tiny_model(quant='F32')}:Q4_0")
    assert quantized.read_bytes() == tiny_model(quant="Q4_0").read_bytes()


def test_missing_draft_is_an_error_only_when_it_is_loaded(home, cli, refused, tiny_model):
    entry = f"[models.own]\nsource = '{tiny_model()}'\ndraft = 'gone.gguf'"
    (home / "models.toml").write_text(entry)
    assert cli("run", "-m", "own", "--plain", "-n", 1, "hi").returncode == 0
    assert "gone.gguf" in refused(1, "run", "-m", "own", "hi")


def test_gated_and_missing_repositories_report_their_cause(hub, cli, refused, monkeypatch):
    assert "no repository own/absent" in refused(1, "models", "pull", "own/absent")
    assert "own/gated is gated" in refused(1, "models", "pull", "own/gated:Q8_0")
    monkeypatch.setenv("HF_TOKEN", "key")
    assert pull_model(cli, "own/gated:Q8_0").exists()


def test_concurrent_processes_download_a_model_once(hub, cli):
    with ThreadPoolExecutor() as pool:
        paths = set(pool.map(pull_model, [cli] * 3, ["own/model:Q8_0"] * 3))
    assert (len(paths), hub.downloads) == (1, ["tiny.q8_0.gguf"])


def test_killed_download_stores_no_partial_quant_and_resumes(hub, cli, home, tmp_path):
    tiny.write_model(tmp_path / "tiny-F32.gguf", shard_tensors=12)
    shards = {f"F32/{file.name}": file.read_bytes() for file in sorted(tmp_path.glob("tiny-*"))}
    hub.files |= shards
    first, hub.stall_at = shards
    command = [sys.executable, "-m", "localspec", "models", "pull", "own/model:F32"]
    with subprocess.Popen(command) as process:
        assert hub.stalled.wait(60)
        process.kill()
    assert list_stored_quants(cli) == {"own/model": []}
    hub.stall_at = None
    assert read_metadata(pull_model(cli, "own/model:F32")).size > 4e6
    assert hub.downloads.count(first) == 1
    assert not list(home.glob("models/**/.work"))


def test_a_local_file_is_quantized_on_demand_and_never_removed(home, cli, refused, tmp_path):
    local_file = tiny.write_model(tmp_path / "own.gguf")
    assert pull_model(cli, local_file) == local_file
    first = pull_model(cli, f"{local_file}:Q4_0").read_bytes()
    tiny.write_model(local_file, seed=1)
    assert pull_model(cli, f"{local_file}:Q4_0").read_bytes() != first
    assert "importance matrix" in refused(1, "models", "pull", f"{local_file}:IQ1_S")
    for name in list_stored_quants(cli):
        assert cli("models", "remove", name).returncode == 0
    assert (list_stored_quants(cli), local_file.exists()) == ({}, True)


def test_models_that_share_a_quant_are_listed_and_stored_separately(hub, cli, refused, monkeypatch):
    small, large = hub.files["tiny.q8_0.gguf"], hub.files["tiny-UD-Q4_K_XL.gguf"]
    hub.files = {"net-1.5b-Q4_K_M.gguf": small, "net-12b-Q4_K_M.gguf": large}
    error = refused(2, "models", "pull", "own/model")
    assert all(file in error for file in hub.files)
    assert pull_model(cli, error.split()[-1]).read_bytes() == small
    assert pull_model(cli, "own/model:net-12b-Q4_K_M.gguf").read_bytes() == large
    assert list_stored_quants(cli) == {"own/model": ["NET-1.5B-Q4_K_M", "NET-12B-Q4_K_M"]}
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    assert cli("models", "remove", "own/model:net-1.5b-q4_k_m").returncode == 0
    assert cli("run", "-m", "own/model:net-12b-Q4_K_M", "-n", 1, "hi").returncode == 0


def test_file_name_tag_selects_among_unquantized_sources(hub, cli, tiny_model):
    hub.files = {"a-F32.gguf": b"other", "b-F32.gguf": tiny_model(quant="F32").read_bytes()}
    assert pull_model(cli, "own/model:b-Q4_0").read_bytes() == tiny_model(quant="Q4_0").read_bytes()
    assert list_stored_quants(cli) == {"own/model": ["B-F32", "B-Q4_0"]}


@pytest.mark.parametrize(
    ("name", "files", "cause"),
    [
        ("own/absent", {}, "no repository"),
        ("own/gated", {"net-Q4_K_M.gguf": b""}, "is gated"),
        ("own/model", {"net-Q4_K_M.gguf": b"not weights"}, "GGUF"),
        ("own/model:IQ1_S", {"net-F16.gguf": b""}, "importance matrix"),
        ("own/model", {"config.json": b'{"model_type": "t5"}', "model.safetensors": b"x"}, "t5"),
    ],
)
def test_failed_pull_leaves_no_files(hub, refused, home, name, files, cause):
    hub.files = files
    assert cause in refused(1, "models", "pull", name)
    assert list(home.glob("models/v1/*")) == []
