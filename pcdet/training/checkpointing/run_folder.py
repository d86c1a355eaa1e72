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
    """The hidden folder for what only restarts and replays need."""
    return output / ".run"


@contextmanager
def claim(output: Path) -> Iterator[None]:
    """Lock the output folder for the block. The system releases the lock when the process ends, however it ends.

    Raises:
        PcdetError: if another run holds the lock, or the folder cannot be written to.
    """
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
    """Write the run's resolved `config`, and its `run` options, for `pcdet replay`.

    The config also gets a file of its own for the user. That is named like `config_file`, and never replaces it.
    """
    path = output / config_file.name
    if path.exists() and config_file.exists() and path.samefile(config_file):
        path = path.with_suffix(".resolved.yaml")
    write_bytes(path, format_yaml(facts["config"]).encode())
    write_bytes(state_folder(output) / "facts.yaml", format_yaml(facts).encode())


def read_facts(output: Path) -> dict[str, Any]:
    """What `save_facts` has written."""
    return read_yaml(state_folder(output) / "facts.yaml")
