"""The cores and memory available to this process, within its affinity mask and cgroup limits."""

import math
import sys
from collections.abc import Iterator
from contextlib import suppress
from ctypes import CDLL, byref, c_int, c_size_t, sizeof
from ipaddress import ip_address
from pathlib import Path

import psutil

CGROUP_ROOT = Path("/sys/fs/cgroup")
PROCESS_CGROUP_FILE = Path("/proc/self/cgroup")


def count_usable_cores(*, logical: bool = False) -> int:
    """Physical cores or hardware threads, within the affinity mask and any cgroup quota."""
    limits = [psutil.cpu_count(logical=logical) or psutil.cpu_count() or 1]
    if hasattr(process := psutil.Process(), "cpu_affinity"):
        limits.append(len(process.cpu_affinity() or ()))
    if sys.platform == "darwin" and not logical:  # efficiency cores delay every thread barrier
        performance_cores = c_int(limits[0])
        size = c_size_t(sizeof(c_int))
        name = b"hw.perflevel0.physicalcpu"
        CDLL(None).sysctlbyname(name, byref(performance_cores), byref(size), None, None)
        limits.append(performance_cores.value)
    for cgroup in _list_cgroups("cpu"):
        if values := _read_limit(cgroup, "cpu.max", "cpu.cfs_quota_us", "cpu.cfs_period_us"):
            limits.append(math.ceil(values[0] / values[1]))  # quota / period
    return min(limits)


def get_usable_memory() -> int:
    """The bytes that can be allocated without swapping or exceeding a cgroup's limit."""
    available_sizes = [psutil.virtual_memory().available]
    for cgroup in _list_cgroups("memory"):
        if values := _read_limit(cgroup, "memory.max", "memory.limit_in_bytes"):
            usage = dict(map(str.split, _read_optional_file(cgroup / "memory.stat").splitlines()))
            available_sizes.append(
                values[0] - int(usage.get("anon") or usage.get("total_rss", "0"))
            )
    return min(available_sizes)


def format_gib(size: int) -> str:
    return f"{size / 2**30:.2f} GiB"


def _list_cgroups(controller: str) -> Iterator[Path]:
    """This process's cgroup and its ancestors. cgroup v1 has a hierarchy for each controller."""
    for line in _read_optional_file(PROCESS_CGROUP_FILE).splitlines():
        _, controllers, path = line.split(":", 2)
        if not controllers or controller in controllers.split(","):
            root = CGROUP_ROOT / controller if controllers else CGROUP_ROOT
            cgroup = Path(path.lstrip("/"))
            yield from (root / ancestor for ancestor in (cgroup, *cgroup.parents))


def _read_limit(cgroup: Path, *file_names: str) -> list[int]:
    """The integers in those of `file_names` that exist; none if unlimited ("max" or "-1")."""
    fields = [field for name in file_names for field in _read_optional_file(cgroup / name).split()]
    return list(map(int, fields)) if all(map(str.isdecimal, fields)) else []


def _read_optional_file(file: Path) -> str:
    with suppress(OSError):
        return file.read_text(encoding="utf-8")
    return ""


def is_loopback(host: str) -> bool:
    with suppress(ValueError):
        return ip_address(host).is_loopback
    return host.lower() == "localhost"
