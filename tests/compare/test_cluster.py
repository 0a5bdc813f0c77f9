"""A real Ray cluster on loopback: a head with no CPUs, and two workers with one each."""

import json
import os
import socket
import tempfile

import pytest


@pytest.fixture
def loopback(tmp_path, monkeypatch):
    """Ray's head queries cloud metadata services unless this file exists."""
    (tmp_path / "ray_bootstrap_config.yaml").write_text("max_workers: 2\n")
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setenv("RAY_USAGE_STATS_ENABLED", "0")
    monkeypatch.setenv("RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER", "0")  # binds loopback only
    return pytest.importorskip("ray.cluster_utils")  # which reads those when it is imported


@pytest.fixture
def cluster(loopback, monkeypatch):
    with tempfile.TemporaryDirectory() as sockets:  # a socket's path must be short
        monkeypatch.setenv("RAY_TMPDIR", sockets)
        cluster = loopback.Cluster()
        try:
            for core_count in (0, 1, 1):
                cluster.add_node(num_cpus=core_count, include_dashboard=False)
            yield cluster
        finally:
            cluster.shutdown()


def test_quality_is_unchanged_after_a_worker_dies(
    run_json, grid_arguments, start_comparison, get_quality_metrics, cluster, tmp_path
):
    local_results = run_json(*grid_arguments, "--out", tmp_path / "alone")
    process = start_comparison(
        (*grid_arguments, "--ray", cluster.address), tmp_path / "spread", cell_count=4
    )
    cluster.remove_node(next(iter(cluster.worker_nodes)), allow_graceful=False)
    assert process.poll() is None
    results = json.loads(process.communicate(timeout=300)[0])
    assert get_quality_metrics(results) == get_quality_metrics(local_results)
    assert results["rows"][0]["speed"]["hosts"] == [socket.gethostname()]
    assert results["machine"]["hosts"][socket.gethostname()].endswith("threads: 1")


def test_a_worker_with_another_source_digest_is_rejected(
    cli, tiny_model, cluster, tmp_path, monkeypatch
):
    """Only the driver has this plugin, although every version number is the same."""
    (metadata := tmp_path / "site" / "extra-1.dist-info").mkdir(parents=True)
    (metadata / "METADATA").write_text("Name: extra\nVersion: 1\n")
    (metadata / "entry_points.txt").write_text("[localspec]\nextra = localspec_extra\n")
    (metadata.parent / "localspec_extra.py").touch()
    monkeypatch.setenv("PYTHONPATH", str(metadata.parent), prepend=os.pathsep)
    process = cli("compare", tiny_model(), "--ray", cluster.address)
    assert (process.returncode, "has other code" in process.stderr) == (1, True)


def test_an_unreachable_address_is_reported(refused, tiny_model, loopback):
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{unused.getsockname()[1]}"
        assert "can't reach Ray" in refused(1, "compare", tiny_model(), "--ray", address)
