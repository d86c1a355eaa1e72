"""Writing a folder of simulated data."""

from pathlib import Path

from pcdet.datasets.source import SIMULATED_MARK
from pcdet.errors import DataError

_MARK_TEXT = b"These scenes and labels were made by `pcdet simulate`. Nothing here is real data.\n"


def claim_folder(root: Path) -> None:
    """Mark `root` as simulated. It must be new, empty or marked already, so that no real data is overwritten."""
    if root.exists() and not (root / SIMULATED_MARK).is_file():
        is_empty_folder = root.is_dir() and not any(root.iterdir())
        if not is_empty_folder:
            problem = "this is not an empty folder, nor one of simulated scenes"
            raise DataError(problem, path=root, fix="name a new one")
    write_file(root / SIMULATED_MARK, _MARK_TEXT)


def write_file(path: Path, content: bytes) -> None:
    """Write a file and its folders. One that would not change keeps its time, so that prepared data stays valid."""
    try:
        if not path.is_file() or path.read_bytes() != content:
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_bytes(content)
    except OSError as error:
        fix = "free some disk space, or choose a place that you may write to"
        raise DataError(f"cannot write the file ({error.strerror})", path=path, fix=fix) from error
