import psutil
import pytest

from localspec.system import hardware


@pytest.fixture
def cgroup(tmp_path, monkeypatch):
    (tmp_path / "process_cgroup").write_text("0::/outer/inner\n")
    (tmp_path / "outer/inner").mkdir(parents=True)
    monkeypatch.setattr(hardware, "PROCESS_CGROUP_FILE", tmp_path / "process_cgroup")
    monkeypatch.setattr(hardware, "CGROUP_ROOT", tmp_path)
    return tmp_path


def test_the_lowest_cgroup_v2_limit_applies(cgroup):
    (cgroup / "outer/cpu.max").write_text("100000 100000\n")
    (cgroup / "outer/inner/cpu.max").write_text("max 100000\n")
    (cgroup / "outer/inner/memory.max").write_text("4096\n")
    (cgroup / "outer/inner/memory.stat").write_text("anon 96\nfile 3000\n")
    (cgroup / "memory.max").write_text("max\n")
    assert (hardware.count_usable_cores(), hardware.get_usable_memory()) == (1, 4000)


def test_the_lowest_cgroup_v1_limit_applies(cgroup):
    (cgroup / "process_cgroup").write_text(
        "5:memory:/docker/a\n3:cpu,cpuacct:/docker/a\n1:name=systemd:/\n"
    )
    files = {
        "cpu/cpu.cfs_quota_us": "50000",
        "cpu/cpu.cfs_period_us": "100000",
        "cpu/docker/cpu.cfs_quota_us": "-1",
        "cpu/docker/cpu.cfs_period_us": "100000",
        "memory/memory.limit_in_bytes": "4096",
        "memory/memory.stat": "cache 3000\ntotal_rss 96",
    }
    for name, text in files.items():
        (cgroup / name).parent.mkdir(exist_ok=True)
        (cgroup / name).write_text(text + "\n")
    assert (hardware.count_usable_cores(), hardware.get_usable_memory()) == (1, 4000)


@pytest.mark.skipif(psutil.MACOS, reason="macOS has no affinity masks")
def test_the_affinity_mask_limits_the_core_count():
    process = psutil.Process()
    cores = process.cpu_affinity()
    process.cpu_affinity(cores[:1])
    try:
        assert hardware.count_usable_cores() == 1
    finally:
        process.cpu_affinity(cores)
