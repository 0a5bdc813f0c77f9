"""The object code cache."""

import shutil
import subprocess
import sys
from pathlib import Path

import localspec_cpu
from localspec_cpu.codegen.compiler import build_module
from localspec_cpu.ggml.hook import emit_hook


def test_corrupt_cached_code_is_recompiled(kernels, tmp_path):
    arguments = tmp_path, emit_hook, kernels.dispatcher.ggml.op_codes
    build_module.__wrapped__(*arguments)
    (file,) = (tmp_path / "code").iterdir()
    intact = file.read_bytes()
    file.write_bytes(intact[:-40])
    assert build_module.__wrapped__(*arguments).get_address("hook")
    assert file.read_bytes() == intact


def test_the_cache_key_depends_on_the_source_of_every_subpackage(tmp_path):
    package = shutil.copytree(Path(localspec_cpu.__file__).parent, tmp_path / "localspec_cpu")
    script = "from localspec_cpu.codegen import compiler; print(compiler.compute_cache_key(0))"

    def compute_key():
        # With -c, the working directory is first on sys.path, so the copy is imported.
        return subprocess.check_output([sys.executable, "-c", script], cwd=tmp_path)

    keys = [compute_key()]
    assert compute_key() == keys[0]
    for name in ("backend.py", "codegen/isa.py", "kernels/matmul.py", "ggml/hook.py"):
        with (package / name).open("a") as stream:
            stream.write("# modified\n")
        keys.append(compute_key())
    assert len(set(keys)) == len(keys)
