import os

import pytest

from pcdet import cpus


@pytest.mark.parametrize(
    ("membership", "files", "quota"),
    [
        ("0::/", {"cpu.max": "150000 100000\n"}, 1.5),
        ("0::/", {"cpu.max": "max 100000\n"}, None),
        ("0::/jobs/7", {"jobs/7/cpu.max": "max 100000", "jobs/cpu.max": "400000 100000"}, 4),
        (
            "4:cpu,cpuacct:/docker/a",
            {"cpu,cpuacct/cpu.cfs_quota_us": "50000\n", "cpu,cpuacct/cpu.cfs_period_us": "100000\n"},
            0.5,
        ),
        ("1:cpu:/\n3:cpuset:/", {"cpu/cpu.cfs_quota_us": "-1\n", "cpu/cpu.cfs_period_us": "100000\n"}, None),
    ],
)
def test_the_quota_of_either_version_of_control_groups(tmp_path, membership, files, quota):
    for name, text in (files | {"membership": membership}).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    assert cpus.cpu_quota(tmp_path / "membership", tmp_path) == quota


@pytest.mark.parametrize(
    ("given", "quota", "added"),
    [
        ({}, None, {"GOMP_SPINCOUNT": "1000"}),
        ({"OMP_WAIT_POLICY": "ACTIVE"}, 2.0, {"OMP_NUM_THREADS": "2"}),
        ({"GOMP_SPINCOUNT": "5"}, 0.3, {"OMP_NUM_THREADS": "1"}),
        ({"GOMP_SPINCOUNT": "5"}, 100.0, {}),
        ({"GOMP_SPINCOUNT": "5", "OMP_NUM_THREADS": "8"}, 2.0, {}),
    ],
)
def test_defaults_follow_the_quota_and_yield_to_the_user(monkeypatch, given, quota, added):
    monkeypatch.setattr(os, "environ", dict(given))
    monkeypatch.setattr(cpus, "cpu_quota", lambda: quota)
    monkeypatch.setattr(cpus, "_visible_cores", lambda: 64)
    cpus.set_thread_defaults()
    assert os.environ == given | added
