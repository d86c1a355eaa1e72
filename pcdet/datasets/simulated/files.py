"""Writing a folder of simulated data."""

from pathlib import Path

from pcdet.datasets.source import SIMULATED_MARK
from pcdet.errors import DataError


def claim_folder(root: Path) -> None:
    if root.exists() and not (root / SIMULATED_MARK).is_file() and (not root.is_dir() or any(root.iterdir())):
        raise DataError("this is not an empty folder, nor one of simulated scenes", path=root, fix="name a new one")
    write_file(
        root / SIMULATED_MARK, b"These scenes and labels were made by `pcdet simulate`. Nothing here is real data.\n"
    )


def write_file(path: Path, content: bytes) -> None:
    """A file that would not change keeps its time."""
    try:
        if not path.is_file() or path.read_bytes() != content:
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_bytes(content)
    except OSError as error:
        fix = "free some disk space, or choose a place that you may write to"
        raise DataError(f"cannot write the file ({error.strerror})", path=path, fix=fix) from error
