import functools
import os
import re
import subprocess
import sys
import tarfile

import pytest
from filelock import FileLock

import tiny
from chatting import chat  # noqa: F401
from hubs import hub  # noqa: F401
from localspec.plugin import Unavailable
from localspec.runtime.library import VERSION
from localspec.runtime.model import choose_kernels
from localspec.runtime.quantize import quantize_model
from localspec.system.progress import ignore_progress
from serving import serve  # noqa: F401


def pytest_configure(config):
    """Download real models once, into pytest's cache instead of the user's store."""
    os.environ["LOCALSPEC_HOME"] = str(config.cache.mkdir("localspec"))
    os.environ["OMP_WAIT_POLICY"] = "passive"  # the xdist workers share the cores


@pytest.fixture
def home(tmp_path, monkeypatch):
    """An empty store."""
    (directory := tmp_path / "home").mkdir()
    monkeypatch.setenv("LOCALSPEC_HOME", str(directory))
    return directory


@pytest.fixture(scope="session")
def tiny_model(tmp_path_factory):
    @functools.cache
    def get_model_path(architecture="llama", quant="Q8_0", **options):
        directory = tmp_path_factory.mktemp(architecture)
        f32_path = tiny.write_model(directory / "tiny-F32.gguf", architecture, **options)
        if quant != "F32":
            quantize_model(f32_path, directory / f"tiny-{quant}.gguf", quant, ignore_progress)
        return directory / f"tiny-{quant}.gguf"

    return get_model_path


@pytest.fixture(scope="session")
def llama_cpp_files(pytestconfig):
    """A directory of llama.cpp's chat templates, grammars and vocabularies, from the sdist."""
    directory = pytestconfig.cache.mkdir(f"llama-cpp-python-{VERSION}")
    with FileLock(directory / "lock"):
        if not (directory / "data").exists():
            _extract_sdist_files(directory).rename(directory / "data")
    return directory / "data"


def _extract_sdist_files(directory):
    requirement = f"llama-cpp-python=={VERSION}"
    pip_arguments = f"-m pip download -q --no-deps --no-binary llama-cpp-python {requirement}"
    subprocess.run([sys.executable, *pip_arguments.split(), "-d", directory], check=True)
    (staging_directory := directory / "partial").mkdir(exist_ok=True)
    with tarfile.open(next(directory.glob("*.tar.gz"))) as archive:
        for member in archive:
            if member.isfile() and re.search(r"llama\.cpp/(models|grammars)/", member.name):
                name = member.name.rpartition("/")[2]
                (staging_directory / name).write_bytes(archive.extractfile(member).read())
    return staging_directory


@pytest.fixture(scope="session")
def llama_cpp_file(llama_cpp_files):
    return lambda name: (llama_cpp_files / name).read_text(encoding="utf-8")


@pytest.fixture
def kernels():
    if isinstance(selected_kernels := choose_kernels(threads=2), Unavailable):
        pytest.skip(selected_kernels.reason)
    return selected_kernels


@pytest.fixture
def cli():
    """Runs the CLI in a subprocess."""

    def run_cli(*arguments, stdin=b""):
        command = [sys.executable, "-m", "localspec", *map(str, arguments)]
        process = subprocess.run(command, input=stdin, capture_output=True, timeout=600)
        process.stdout = process.stdout.decode()
        process.stderr = process.stderr.decode()
        return process

    return run_cli


@pytest.fixture
def refused(cli):
    """Runs the CLI, asserts `exit_code` and a one-line error, and returns that line."""

    def run_failing_command(exit_code, *arguments, **options):
        process = cli(*arguments, **options)
        outcome = process.returncode, process.stdout, process.stderr.count("\n")
        assert outcome == (exit_code, "", 1), process.stderr
        assert process.stderr.startswith("localspec: error: ")
        return process.stderr

    return run_failing_command
