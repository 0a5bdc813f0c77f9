import json
import os
import subprocess
import sys
import zipfile
from pathlib import Path

from hatchling.builders.wheel import WheelBuilder

ROOT = Path(__file__).parents[1]


def test_the_wheel_contains_the_catalog_and_the_plugins(tiny_model, tmp_path):
    (wheel,) = WheelBuilder(str(ROOT)).build(directory=str(tmp_path), versions=["standard"])
    zipfile.ZipFile(wheel).extractall(site_packages := tmp_path / "site")
    script = f"""
import sys, localspec
from localspec.store.catalog import read_catalog
localspec.Engine(localspec.Setup({str(tiny_model())!r})).generate(localspec.Request("hi", 2))
modules = [module for name, module in sys.modules.items() if name.startswith("localspec")]
print(*read_catalog(), *(module.__file__ for module in modules))
"""
    environment = os.environ | {"PYTHONPATH": str(site_packages)}
    output = subprocess.check_output([sys.executable, "-c", script], cwd=tmp_path, env=environment)
    fields = output.decode().split()
    assert "smollm2-1.7b" in fields
    assert str(site_packages / "localspec_drafters" / "lookup.py") in fields
    assert all(field.startswith(str(site_packages)) for field in fields if field.endswith(".py"))


def test_the_example_plugin_installs_and_registers_its_rule_and_drafter(
    cli, tiny_model, tmp_path, monkeypatch
):
    pip_arguments = "-m pip install -q --no-index --no-deps --no-build-isolation --target"
    example = ROOT / "examples" / "localspec-margin"
    subprocess.run([sys.executable, *pip_arguments.split(), tmp_path, example], check=True)
    monkeypatch.setenv("PYTHONPATH", str(tmp_path), prepend=os.pathsep)

    model_flags = "-m", tiny_model(), "-md", tiny_model(seed=1)
    process = cli(
        "run", *model_flags, "--accept", "margin:99", "--temp", 0, "-n", 30, "--json", "hi"
    )
    assert json.loads(process.stdout)["stats"]["relaxed"] > 5
    assert "margin:M" in cli("run", *model_flags, "--accept", "margin", "hi").stderr

    script = f"""
from localspec import Engine, Request, Setup
request = Request("hi", 60, logit_bias={{ord("z"): 99}}, accept="margin:0")
for piece in list(Engine(Setup({str(tiny_model())!r})).stream(request))[:-1]:
    print(piece.token.drafter)
"""
    assert "echo" in subprocess.check_output([sys.executable, "-c", script], text=True).split()
