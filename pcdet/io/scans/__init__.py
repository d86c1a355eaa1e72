"""Point clouds in the formats that sensors and tools write. `read_cloud` chooses the reader by the file's suffix."""

from pathlib import Path

from pcdet.errors import DataError
from pcdet.io.scans.cloud import Cloud
from pcdet.io.scans.columns import read_bin, read_npy
from pcdet.io.scans.las import read_las
from pcdet.io.scans.pcd import read_pcd
from pcdet.io.scans.ply import read_ply
from pcdet.io.scans.text import read_text_columns

__all__ = ["SUFFIXES", "TEXT_SUFFIXES", "Cloud", "read_cloud", "scan_name"]

TEXT_SUFFIXES = (".txt", ".csv", ".tsv", ".xyz", ".pts", ".asc")
_READERS = {
    ".npy": read_npy,
    ".pcd": read_pcd,
    ".ply": read_ply,
    ".las": read_las,
    ".laz": read_las,
    **dict.fromkeys(TEXT_SUFFIXES, read_text_columns),
}
SUFFIXES = (".bin", *_READERS)


def read_cloud(path: str | Path, columns: int | None = None) -> Cloud:
    """Read a scan of any known format.

    Args:
        path: A `.bin`, `.npy`, `.pcd`, `.ply`, `.las` or `.laz` file, or a text file that ends in `.txt`, `.csv`,
            `.tsv`, `.xyz`, `.pts` or `.asc`.
        columns: The number of values for each point of a `.bin` file. If absent, it is worked out from the values.

    Returns:
        The points as the file has them: in its coordinates, and with any that are not finite.

    Raises:
        DataError: If the file is missing, damaged, past a limit, or of an unknown kind.
        PcdetError: If it is LAS or LAZ, and the extra `las` is not installed.
    """
    path = Path(path)
    suffix = path.suffix.lower()
    if suffix not in SUFFIXES:
        raise DataError("this is not a known kind of scan", path=path, fix=f"convert it to one of {' '.join(SUFFIXES)}")
    try:
        if suffix == ".bin":
            return read_bin(path, columns)
        return _READERS[suffix](path)
    except OSError as error:
        raise DataError(f"cannot read the scan ({error.strerror})", path=path, fix="restore the file") from error


def scan_name(path: Path) -> str:
    """The file's name without its suffix. nuScenes' files have two: `.pcd.bin`."""
    return path.stem.removesuffix(".pcd")
