"""Point clouds in the formats that sensors and tools write. `read_cloud` chooses the reader by the file's suffix."""

from collections.abc import Callable
from pathlib import Path

from pcdet.errors import DataError
from pcdet.io.scans.cloud import Cloud, FieldNames, as_cloud
from pcdet.io.scans.columns import read_bin, read_npy
from pcdet.io.scans.las import read_las
from pcdet.io.scans.pcd import read_pcd
from pcdet.io.scans.ply import read_ply
from pcdet.io.scans.text import read_text_columns
from pcdet.structures.geometry import Array

__all__ = ["SUFFIXES", "TEXT_SUFFIXES", "Cloud", "FieldNames", "read_cloud", "scan_name"]

TEXT_SUFFIXES = (".txt", ".csv", ".tsv", ".xyz", ".pts", ".asc")
_READERS: dict[str, Callable[[Path], dict[str, Array] | Array]] = {
    ".npy": read_npy,
    ".pcd": read_pcd,
    ".ply": read_ply,
    ".las": read_las,
    ".laz": read_las,
}
SUFFIXES = (".bin", *_READERS, *TEXT_SUFFIXES)


def read_cloud(path: str | Path, columns: int | None = None, fields: FieldNames | None = None) -> Cloud:
    """Read a scan of any known format.

    Args:
        path: A `.bin`, `.npy`, `.pcd`, `.ply`, `.las` or `.laz` file, or a text file that ends in `.txt`, `.csv`,
            `.tsv`, `.xyz`, `.pts` or `.asc`.
        columns: The number of values for each point of a `.bin` file. If absent, it is worked out from the values.
        fields: For x, y, z or a feature, its name in the file or its column counted from 1, as in
            `{"x": "East", "y": "North", "z": 3}`. By default the usual names are looked for.

    Returns:
        The points as the file has them: in its coordinates, and with any that are not finite. If a text file's header
        gives the coordinates a unit, they are converted to metres.

    Raises:
        DataError: If the file is missing, damaged, past a limit, or of an unknown kind.
        PcdetError: If it is LAS or LAZ, and the extra `las` is not installed.
    """
    path = Path(path)
    suffix = path.suffix.lower()
    if suffix not in SUFFIXES:
        raise DataError("this is not a known kind of scan", path=path, fix=f"convert it to one of {' '.join(SUFFIXES)}")
    try:
        if suffix in TEXT_SUFFIXES:
            return read_text_columns(path, fields or {})
        if suffix == ".bin":
            return as_cloud(read_bin(path, columns), path, fields or {})
        return as_cloud(_READERS[suffix](path), path, fields or {})
    except OSError as error:
        raise DataError(f"cannot read the scan ({error.strerror})", path=path, fix="restore the file") from error


def scan_name(path: Path) -> str:
    """The file's name without its suffix. nuScenes' files have two: `.pcd.bin`."""
    return path.stem.removesuffix(".pcd")
