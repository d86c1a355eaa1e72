"""The processes of one run, and how they talk."""

import importlib
import os
import subprocess
import time
import uuid
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import timedelta
from typing import Any, TypeVar

import torch
import torch.distributed as dist

from pcdet.errors import ConfigError
from pcdet.ops.device_health import is_fatal
from pcdet.runtime.faults import RestartNeeded, describe

T = TypeVar("T")
_PATIENCE = timedelta(hours=2)  # another rank may be preparing the data; the watchdog ends real hangs


class LostContact(RestartNeeded):
    """Another rank died or stalled."""


@contextmanager
def _talking() -> Iterator[None]:
    try:
        yield
    except RuntimeError as error:
        if is_fatal(error):  # this rank's own error, which came late
            raise RestartNeeded(describe(error)) from error
        raise LostContact(f"lost contact with the other ranks ({describe(error)})") from error


class Ranks:
    """torch's default process group, or this process alone if there is none."""

    def __init__(self, before_waiting: Callable[[], None] = lambda: None) -> None:
        joined = dist.is_available() and dist.is_initialized()
        self.rank, self.world_size = (dist.get_rank(), dist.get_world_size()) if joined else (0, 1)
        self._before_waiting = before_waiting

    @property
    def is_main(self) -> bool:
        return self.rank == 0

    def all_reduce(self, tensor: torch.Tensor) -> None:
        """In place."""
        self._together(dist.all_reduce, tensor)

    def broadcast(self, tensor: torch.Tensor) -> None:
        self._together(dist.broadcast, tensor, 0)

    def gather(self, value: T) -> list[T]:
        """Every rank's value, on every rank."""
        values = [value] * self.world_size
        self._together(dist.all_gather_object, values, value)
        return values

    def _together(self, collective: Callable[..., Any], *arguments: Any) -> None:
        if self.world_size > 1:
            self._before_waiting()
            with _talking():
                collective(*arguments)


@dataclass(frozen=True)
class Placement:
    """Where a launcher put this process."""

    rank: int = 0
    world_size: int = 1
    local_rank: int = 0
    address: str = ""  # of the rendezvous, as a URL

    @classmethod
    def find(cls, launcher: str, local_rank: int | None, port: int) -> "Placement":
        """torchrun is recognised by its variables, whatever `launcher` says."""
        env = os.environ
        if "RANK" in env and "WORLD_SIZE" in env:
            local_rank = int(env.get("LOCAL_RANK", 0)) if local_rank is None else local_rank
            return cls(int(env["RANK"]), int(env["WORLD_SIZE"]), local_rank, "env://")
        if launcher == "slurm" and "SLURM_PROCID" in env:
            rank, size = int(env["SLURM_PROCID"]), int(env["SLURM_NTASKS"])
            address = f"tcp://{env.get('MASTER_ADDR') or _first_slurm_host()}:{env.get('MASTER_PORT', port)}"
            return cls(rank, size, int(env.get("SLURM_LOCALID", 0)), address)
        if launcher != "none":
            starter = "srun" if launcher == "slurm" else "torchrun"
            problem = f"--launcher {launcher} was given, but {starter} did not start this process"
            raise ConfigError(problem, fix=f"start it with {starter} (docs/distributed.md), or drop the flag")
        return cls()

    @contextmanager
    def join(self, device: torch.device) -> Iterator[Ranks]:
        if self.world_size > 1:
            # An optimiser would import it later, and its default arguments would then keep the group alive.
            # That group's threads can abort the process as Python exits.
            importlib.import_module("torch.distributed.nn")
            with _talking():
                store, _, _ = next(dist.rendezvous(self.address, self.rank, self.world_size, timeout=_PATIENCE))
                fresh = dist.PrefixStore(self._agree_on_prefix(store), store)
                backend = "nccl" if device.type == "cuda" and dist.is_nccl_available() else "gloo"
                dist.init_process_group(
                    backend, store=fresh, rank=self.rank, world_size=self.world_size, timeout=_PATIENCE
                )
        yield Ranks()
        if self.world_size > 1:  # not after an error, when it could wait for a rank that is gone
            dist.destroy_process_group()

    def _agree_on_prefix(self, store: Any) -> str:
        """torchrun's store outlives a restart, with the addresses of dead ranks in it. So each start uses new keys.

        Its restart count will not do as their prefix, because that can differ between machines.
        """
        own = uuid.uuid4().hex
        if self.rank > 0:
            store.set(f"pcdet/token/{self.rank}", own)
            prefix = store.get(f"pcdet/answer/{own}").decode()
            store.set(f"{prefix}/arrived/{self.rank}", "")
            return prefix
        for rank in range(1, self.world_size):
            while not store.check([f"{own}/arrived/{rank}"]):  # the token may still be a dead rank's
                store.set(f"pcdet/answer/{store.get(f'pcdet/token/{rank}').decode()}", own)
                time.sleep(0.01)
        return own


def _first_slurm_host() -> str:
    nodes = os.environ.get("SLURM_STEP_NODELIST") or os.environ.get("SLURM_NODELIST", "")
    try:
        return subprocess.check_output(["scontrol", "show", "hostnames", nodes], text=True).split()[0]
    except (OSError, subprocess.CalledProcessError, IndexError) as error:
        raise ConfigError(f"scontrol did not name the job's first node ({error})", fix="set MASTER_ADDR") from error
