"""The processes of one run (its ranks): where a launcher put each, how they find each other, and how they talk."""

import importlib
import os
import subprocess
import time
import uuid
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import timedelta
from typing import TypeVar

import torch
import torch.distributed as dist

from pcdet.errors import ConfigError
from pcdet.ops.device_health import is_fatal
from pcdet.runtime.faults import RestartNeeded, describe

T = TypeVar("T")
_TIMEOUT = timedelta(hours=2)  # another rank may be preparing the data; the watchdog ends real hangs
_STARTERS = {"slurm": "srun"}  # any other launcher is torchrun


class LostContact(RestartNeeded):
    """Another rank died or stalled."""


@contextmanager
def _communicating() -> Iterator[None]:
    """Tell a failure of another rank from one of this rank's device. Both need a restart."""
    try:
        yield
    except RuntimeError as error:
        if is_fatal(error):  # this rank's own error, which came late
            raise RestartNeeded(describe(error)) from error
        raise LostContact(f"lost contact with the other ranks ({describe(error)})") from error


class Ranks:
    """The collectives of torch's default process group. In a process that is alone, they do nothing.

    Every rank must make the same calls in the same order. Any of them raises `LostContact` if a rank is gone.

    Args:
        before_waiting: called before each collective, so that a watchdog can tell waiting from hanging.

    Attributes:
        rank: this process's number, from 0.
        world_size: how many processes there are.
    """

    def __init__(self, before_waiting: Callable[[], None] = lambda: None) -> None:
        self._before_waiting = before_waiting
        self.rank = 0
        self.world_size = 1
        if dist.is_available() and dist.is_initialized():
            self.rank = dist.get_rank()
            self.world_size = dist.get_world_size()

    @property
    def is_main(self) -> bool:
        """Whether this is rank 0, which alone writes the run's checkpoints and logs."""
        return self.rank == 0

    def all_reduce(self, tensor: torch.Tensor) -> None:
        """Replace the tensor, in place, by its sum over the ranks."""
        self._run_collective(dist.all_reduce, tensor)

    def broadcast(self, tensor: torch.Tensor) -> None:
        """Replace the tensor, in place, by the main rank's."""
        self._run_collective(dist.broadcast, tensor, 0)

    def gather(self, value: T) -> list[T]:
        """Every rank's value, on every rank. The values are pickled."""
        values = [value] * self.world_size
        self._run_collective(dist.all_gather_object, values, value)
        return values

    def from_main(self, value: T) -> T:
        """The main rank's value, on every rank."""
        return self.gather(value)[0]

    def barrier(self) -> None:
        """Wait until every rank has come this far."""
        self.gather(None)

    def _run_collective(self, collective: Callable[..., object], *arguments: object) -> None:
        if self.world_size == 1:
            return
        self._before_waiting()
        with _communicating():
            collective(*arguments)


@dataclass(frozen=True)
class Placement:
    """Where a launcher put this process. The defaults are those of a process that is alone.

    Attributes:
        rank: its number among all processes.
        world_size: how many processes there are.
        local_rank: its number on its machine, which picks its GPU.
        address: of the rendezvous, as a URL.
    """

    rank: int = 0
    world_size: int = 1
    local_rank: int = 0
    address: str = ""

    @classmethod
    def find(cls, launcher: str, local_rank: int | None, port: int) -> "Placement":
        """Read the launcher's environment variables. torchrun is recognised by them, whatever `launcher` says.

        Raises:
            ConfigError: if `launcher` is not `none`, and did not start this process.
        """
        env = os.environ
        if "RANK" in env and "WORLD_SIZE" in env:
            if local_rank is None:
                local_rank = int(env.get("LOCAL_RANK", 0))
            return cls(int(env["RANK"]), int(env["WORLD_SIZE"]), local_rank, "env://")
        if launcher == "slurm" and "SLURM_PROCID" in env:
            host = env.get("MASTER_ADDR") or _first_slurm_host()
            return cls(
                rank=int(env["SLURM_PROCID"]),
                world_size=int(env["SLURM_NTASKS"]),
                local_rank=int(env.get("SLURM_LOCALID", 0)),
                address=f"tcp://{host}:{env.get('MASTER_PORT', port)}",
            )
        if launcher != "none":
            starter = _STARTERS.get(launcher, "torchrun")
            problem = f"--launcher {launcher} was given, but {starter} did not start this process"
            raise ConfigError(problem, fix=f"start it with {starter} (docs/distributed.md), or drop the flag")
        return cls()

    @contextmanager
    def join(self, device: torch.device) -> Iterator[Ranks]:
        """Form the process group with the other ranks, for the length of the block."""
        if self.world_size > 1:
            self._init_process_group(device)
        yield Ranks()
        if self.world_size > 1:  # not after an error, when it could wait for a rank that is gone
            dist.destroy_process_group()

    def _init_process_group(self, device: torch.device) -> None:
        # An optimiser would import it later, and its default arguments would then keep the group alive.
        # That group's threads can abort the process as Python exits.
        importlib.import_module("torch.distributed.nn")
        backend = "gloo"
        if device.type == "cuda" and dist.is_nccl_available():
            backend = "nccl"
        with _communicating():
            store, _, _ = next(dist.rendezvous(self.address, self.rank, self.world_size, timeout=_TIMEOUT))
            fresh_store = dist.PrefixStore(self._agree_on_prefix(store), store)
            dist.init_process_group(
                backend, store=fresh_store, rank=self.rank, world_size=self.world_size, timeout=_TIMEOUT
            )

    def _agree_on_prefix(self, store: "dist.Store") -> str:
        """torchrun's store outlives a restart, with the addresses of dead ranks in it. So each start uses new keys.

        Its restart count will not do as their prefix, because that can differ between machines. Instead each rank
        posts a random token, and the main rank answers every token with its own, which becomes the prefix.
        """
        token = uuid.uuid4().hex
        if self.rank > 0:
            store.set(f"pcdet/token/{self.rank}", token)
            prefix = store.get(f"pcdet/answer/{token}").decode()
            store.set(f"{prefix}/arrived/{self.rank}", "")
            return prefix
        for rank in range(1, self.world_size):
            while not store.check([f"{token}/arrived/{rank}"]):
                posted = store.get(f"pcdet/token/{rank}").decode()  # it may still be a dead rank's
                store.set(f"pcdet/answer/{posted}", token)
                time.sleep(0.01)
        return token


def _first_slurm_host() -> str:
    nodes = os.environ.get("SLURM_STEP_NODELIST") or os.environ.get("SLURM_NODELIST", "")
    try:
        return subprocess.check_output(["scontrol", "show", "hostnames", nodes], text=True).split()[0]
    except (OSError, subprocess.CalledProcessError, IndexError) as error:
        raise ConfigError(f"scontrol did not name the job's first node ({error})", fix="set MASTER_ADDR") from error
