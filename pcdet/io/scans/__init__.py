"""Point clouds in the formats that sensors and tools write."""

from pathlib import Path

from pcdet.errors import DataError
from pcdet.io.scans.cloud import Cloud
from pcdet.io.scans.columns import read_bin, read_npy, read_text_columns
from pcdet.io.scans.las import read_las
from pcdet.io.scans.pcd import read_pcd
from pcdet.io.scans.ply import read_ply

__all__ = ["SUFFIXES", "TEXT_SUFFIXES", "Cloud", "read_cloud", "scan_name"]

TEXT_SUFFIXES = (".txt", ".csv", ".tsv", ".xyz", ".pts", ".asc")
_READERS = {".npy": read_npy, ".pcd": read_pcd, ".ply": read_ply, ".las": read_las, ".laz": read_las}
_READERS |= dict.fromkeys(TEXT_SUFFIXES, read_text_columns)
SUFFIXES = (".bin", *_READERS)


def read_cloud(path: str | Path, columns: int | None = None) -> Cloud:
    """By its suffix. `columns` is for `.bin` files, and is worked out if absent."""
    path = Path(path)
    if (suffix := path.suffix.lower()) not in SUFFIXES:
        raise DataError("this is not a known kind of scan", path=path, fix=f"convert it to one of {' '.join(SUFFIXES)}")
    try:
        return read_bin(path, columns) if suffix == ".bin" else _READERS[suffix](path)
    except OSError as error:
        raise DataError(f"cannot read the scan ({error.strerror})", path=path, fix="restore the file") from error


def scan_name(path: Path) -> str:
    """nuScenes' files end in `.pcd.bin`."""
    return path.stem.removesuffix(".pcd")
