"""The checks of `localspec doctor`. It loads the models, so that the engine's own checks run."""

import platform
import shutil
from contextlib import closing
from dataclasses import dataclass, field, replace
from typing import Literal

from localspec.config.messages import ToolCall
from localspec.config.setup import Setup
from localspec.engine.loading import LoadedModels, resolve_references
from localspec.errors import ModelError
from localspec.plugin import Unavailable
from localspec.prompting.template import ChatTemplate
from localspec.prompting.tools.selection import select_support
from localspec.runtime.library import (
    GPU_INSTALL,
    VERSION,
    list_cpu_features,
    list_devices,
    list_gpus,
)
from localspec.runtime.model import choose_kernels
from localspec.store.fetch import locate_model
from localspec.system.hardware import count_usable_cores, format_gib, get_usable_memory
from localspec.system.paths import get_home_directory
from localspec.system.progress import ignore_progress


@dataclass(frozen=True)
class Finding:
    topic: str
    text: str


@dataclass
class Diagnosis:
    ok: bool = True
    bit_exact: bool | None = None
    """None if the target could not be loaded."""
    tool_format: Literal["native", "generic"] | None = None
    """Whether tool calls use the target's own format. None if it could not be loaded."""
    findings: list[Finding] = field(default_factory=list)

    def add_finding(self, topic: str, text: str) -> None:
        self.findings.append(Finding(topic, text))


def run_diagnostics(setup: Setup) -> Diagnosis:
    diagnosis = Diagnosis()
    _report_hardware(diagnosis)
    try:
        _report_models(diagnosis, setup)
    except ModelError as error:
        diagnosis.ok = False
        diagnosis.add_finding("problem", str(error))
    return diagnosis


def _report_hardware(diagnosis: Diagnosis) -> None:
    backend = ", ".join(device.name for device in list_gpus()) or "CPU"
    diagnosis.add_finding(
        "backend", f"{backend}, llama-cpp-python {VERSION}, {platform.platform()}"
    )
    for device in list_devices():
        free_bytes = get_usable_memory() if device.kind == "CPU" else device.free
        diagnosis.add_finding(device.kind, f"{device.description}, {format_gib(free_bytes)} free")
    if not list_gpus():
        cause = "this build doesn't use it" if shutil.which("nvidia-smi") else "none in use"
        diagnosis.add_finding("GPU", f"{cause}; for CUDA or Metal, run {GPU_INSTALL}")
    diagnosis.add_finding("cores", f"{count_usable_cores()} usable")
    diagnosis.add_finding("features", " ".join(list_cpu_features()))
    kernels = choose_kernels(threads=1)
    name = f"ggml's: {kernels.reason}" if isinstance(kernels, Unavailable) else kernels.name
    diagnosis.add_finding("CPU kernels", name)
    diagnosis.add_finding("store", str(get_home_directory()))


def _report_models(diagnosis: Diagnosis, setup: Setup) -> None:
    paths = []
    for role, reference in zip(("target", "draft"), resolve_references(setup), strict=True):
        paths.append(path := reference and locate_model(reference))
        if path:
            status = str(reference)
        elif reference:
            status = f"{reference} isn't stored yet; `localspec models pull {reference}` fetches it"
        else:
            status = "no model, only lookup and recycling"
        diagnosis.add_finding(role, status)
    target_path, draft_path = paths
    if not target_path:
        return
    setup = replace(setup, model=target_path, draft=draft_path or "none")
    with closing(LoadedModels(setup, ignore_progress)) as models:
        for notice in models.notices:
            diagnosis.add_finding("notice", notice)
        if draft_path:
            diagnosis.add_finding("vocabulary", f"shared: {models.target.model.metadata.tokenizer}")
        required_bytes = sum(
            runner.model.metadata.estimate_memory(runner.capacity) for runner in models.runners
        )
        status = f"fits: {format_gib(required_bytes)} with {models.target.capacity:,} of context"
        diagnosis.add_finding("memory", status)
        coverage = models.target.coverage
        diagnosis.add_finding("tuned", ", ".join(coverage.tuned) or "nothing")
        diagnosis.add_finding("left to ggml", ", ".join(coverage.left) or "no matmul or attention")
        diagnosis.bit_exact = coverage.bit_exact
        if coverage.bit_exact:
            status = "yes: `exact` gives the tokens of --plain, and a seed is reproducible"
        else:
            status = "no: every token is sampled from the target, but rounding can flip a near tie"
        diagnosis.add_finding("bit-exact", status)
        _report_tool_format(diagnosis, models.template)


def _report_tool_format(diagnosis: Diagnosis, template: ChatTemplate) -> None:
    support = select_support(template)
    diagnosis.tool_format = "native" if support.is_native else "generic"
    example = support.syntax.format_calls([ToolCall("NAME", '{"KEY": 1}')]).replace("\n", " ")
    diagnosis.add_finding("tool calls", f"{diagnosis.tool_format} format: {example}")
