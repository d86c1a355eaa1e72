"""A run's output folder, which one run at a time may use."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from pcdet.config.yaml_format import format_yaml, read_yaml
from pcdet.errors import PcdetError
from pcdet.io.atomic import write_bytes

_LOCK_WAIT = 3.0  # seconds, for a process that is on its way out


def state_folder(output: Path) -> Path:
    """What only restarts and replays need."""
    return output / ".run"


@contextmanager
def claim(output: Path) -> Iterator[None]:
    """The system releases the lock when the process ends, however it ends."""
    lock = FileLock(state_folder(output) / "lock")
    try:
        state_folder(output).mkdir(parents=True, exist_ok=True)
        lock.acquire(timeout=_LOCK_WAIT)
    except Timeout as error:
        fix = "wait for it, or give this run another --output_dir"
        raise PcdetError("another run is using this output folder", path=output, fix=fix) from error
    except OSError as error:
        problem = f"cannot write to the output folder ({error.strerror})"
        raise PcdetError(problem, path=output, fix="choose another with --output_dir") from error
    try:
        yield
    finally:
        lock.release()


def save_facts(output: Path, facts: Mapping[str, Any], config_file: Path) -> None:
    """`facts` has the resolved `config`, which also gets a file named like `config_file`, and the `run` options."""
    path = output / config_file.name
    if path.exists() and config_file.exists() and path.samefile(config_file):
        path = path.with_suffix(".resolved.yaml")
    write_bytes(path, format_yaml(facts["config"]).encode())
    write_bytes(state_folder(output) / "facts.yaml", format_yaml(facts).encode())


def read_facts(output: Path) -> dict[str, Any]:
    return read_yaml(state_folder(output) / "facts.yaml")
