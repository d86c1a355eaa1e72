"""How many threads to run, and how they wait. Nothing here imports torch, which reads these settings as it loads."""

import os
from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path

# An idle OpenMP thread spins before it sleeps. A short spin bridges the gaps between operators. GNU's default of
# 300,000 rounds also burns the time that a thread which shares its core with another process needs to catch up.
_SPIN_ROUNDS = 1000
_WAITING_VARIABLES = ("OMP_WAIT_POLICY", "GOMP_SPINCOUNT")
_THREAD_VARIABLES = ("OMP_NUM_THREADS", "MKL_NUM_THREADS")
# The files that give a control group's allowed time and its period: in version 2, and in version 1.
_QUOTA_FILES = (["cpu.max"], ["cpu.cfs_quota_us", "cpu.cfs_period_us"])


def set_thread_defaults() -> None:
    """Set the environment of this process and its children, wherever the user has made no choice."""
    if not _any_is_set(_WAITING_VARIABLES):
        os.environ["GOMP_SPINCOUNT"] = str(_SPIN_ROUNDS)
    if not _any_is_set(_THREAD_VARIABLES) and usable_cores() < _visible_cores():
        os.environ["OMP_NUM_THREADS"] = str(usable_cores())


def _any_is_set(variables: Iterable[str]) -> bool:
    return any(os.environ.get(name) for name in variables)


def usable_cores() -> int:
    """The cores that this process may run on, or fewer if a container's quota pays for fewer."""
    quota = cpu_quota()
    if quota is None:
        return _visible_cores()
    return min(_visible_cores(), max(1, round(quota)))


def cpu_quota(membership: Path = Path("/proc/self/cgroup"), mount: Path = Path("/sys/fs/cgroup")) -> float | None:
    """The tightest quota, in cores, of this process's control groups and those above them. None if there is none."""
    quotas = []
    for group in _control_groups(membership, mount):
        for files in _QUOTA_FILES:
            with suppress(OSError, ValueError):  # "max" is no number
                content = " ".join((group / name).read_text() for name in files)
                allowed, period = content.split()
                quotas.append(int(allowed) / int(period))
    limits = [quota for quota in quotas if quota > 0]  # version 1 spells no limit as -1
    return min(limits, default=None)


def _control_groups(membership: Path, mount: Path) -> Iterator[Path]:
    """Folders that may hold a quota. A container sees its own group at the top of the mount."""
    if not membership.exists():
        return
    for line in membership.read_text().splitlines():
        _, controllers, path = line.split(":", 2)
        if controllers == "" or "cpu" in controllers.split(","):
            group = Path(path.lstrip("/"))
            for level in (group, *group.parents):
                yield mount / controllers / level


def _visible_cores() -> int:
    """The cores that the scheduler allows this process, whatever its quota."""
    if hasattr(os, "sched_getaffinity"):
        return len(os.sched_getaffinity(0))
    return os.cpu_count() or 1
