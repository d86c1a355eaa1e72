"""The lists of frames in `ImageSets/`, which the official download lacks."""

import hashlib
import http.client
import os
import re
import urllib.request
from collections import Counter
from pathlib import Path

from pcdet.console import log
from pcdet.datasets.cache.store import cache_folder, is_writable
from pcdet.errors import DataError, first_few
from pcdet.io.atomic import write_bytes
from pcdet.io.rows import read_rows

# The split of Chen et al. (2015), which published results use.
STANDARD_URL = (
    "https://raw.githubusercontent.com/open-mmlab/OpenPCDet/"
    "8cacccec11db6f59bf6934600c9a175dae254806/data/kitti/ImageSets"
)
STANDARD_SHA256 = {
    "train": "b6417a1d9b18c8fdb085128e633d28ff321b7674a6d1b3841b8f43d865b281cb",
    "val": "657ac4bcc1e156e5b106a4ca18e1f88e012787ea1d2b5d0adeea97fee903fa86",
}
_TIMEOUT = 15  # seconds
_MAX_BYTES = 1 << 20


def frames_folder(root: Path, split: str) -> Path:
    """Return the folder of a split's files: `testing/` for the split `test`, and `training/` for all others.

    Raises:
        DataError: If it has no `velodyne/`.
    """
    if split == "test":
        folder = root / "testing"
    else:
        folder = root / "training"
    if not (folder / "velodyne").is_dir():
        fix = "unpack KITTI's Velodyne scans there, or correct DATA_CONFIG.DATA_PATH (data/README.md has the layout)"
        raise DataError("the folder is missing", path=folder / "velodyne", fix=fix)
    return folder


def list_path(root: Path, split: str) -> Path:
    """Return where the list of a split's frames belongs."""
    return root / "ImageSets" / f"{split}.txt"


def split_frames(root: Path, split: str) -> list[str]:
    """Return the ids of a split's frames, from its list.

    Without a list, `test` is all of `testing/`, `train` and `val` are the standard ones, and `trainval` is both.

    Raises:
        DataError: If there is no list and none can be downloaded, or if the split is empty.
    """
    origin = list_path(root, split)
    scans = frames_folder(root, split) / "velodyne"
    if origin.exists():
        frame_ids = read_frame_list(origin, scans)
    elif split == "test":
        origin = scans
        frame_ids = sorted(scan.stem for scan in scans.glob("[!.]*.bin"))
    elif split == "trainval":
        frame_ids = split_frames(root, "train") + split_frames(root, "val")
    elif split in STANDARD_SHA256:
        frame_ids = read_frame_list(_standard_list(origin), scans)
    else:
        raise DataError("the split list is missing", path=origin, fix="write it, with one frame number on each line")
    if not frame_ids:
        raise DataError(f"the split {split} has no frames", path=origin, fix="add some, or name another in DATA_SPLIT")
    return frame_ids


def read_frame_list(path: Path, folder: Path) -> list[str]:
    """Read a list with one frame on each line, which may carry its file's suffix.

    Args:
        path: The list.
        folder: Holds a file for each frame. It settles whether `8` means `000008`, as after a spreadsheet.

    Returns:
        The frame ids in the list's order, with any repeats.

    Raises:
        DataError: If a line cannot be the name of a frame.
    """
    present = {file.stem for file in folder.iterdir()}
    frame_ids = []
    for row in read_rows(path):
        frame_id = re.sub(r"\.(bin|txt|png)$", "", " ".join(row.fields))
        is_stray_text = len(row.fields) > 1 and frame_id not in present
        if is_stray_text or not is_plain_name(frame_id):
            raise row.error(f"{frame_id!r:.40} is not the name of a frame", "write one on each line, like 000008")
        if frame_id not in present and frame_id.zfill(6) in present:
            frame_id = frame_id.zfill(6)
        frame_ids.append(frame_id)
    repeated = [frame_id for frame_id, count in Counter(frame_ids).items() if count > 1]
    if repeated:
        log.warning(f"{path} lists {first_few(repeated)} more than once; each line counts as a frame")
    return frame_ids


def is_plain_name(frame_id: str) -> bool:
    """Results are written under the frame's name, so it must not be a path."""
    return re.fullmatch(r"[^/\\:\0]{1,200}", frame_id) is not None


def _standard_list(wanted: Path) -> Path:
    """Fetch a standard list to `wanted`, or to the cache if that is read-only, and return where it is."""
    split = wanted.stem
    cached = cache_folder() / "kitti_splits" / wanted.name
    if cached.is_file() and _is_standard(cached.read_bytes(), split):
        return cached
    content = _download(wanted)
    if is_writable(wanted.parent):
        path = wanted
    else:
        path = cached
    write_bytes(path, content)
    log.info(f"Downloaded the standard {split} split to {path}")
    return path


def _download(wanted: Path) -> bytes:
    """The content of the standard list that belongs at `wanted`, checked against its hash."""
    base_url = os.environ.get("PCDET_SPLITS_URL", STANDARD_URL).rstrip("/")
    url = f"{base_url}/{wanted.name}"
    fix = f"fetch {url} on another machine and save it as this file, or write your own list of frame numbers there"
    try:
        with urllib.request.urlopen(url, timeout=_TIMEOUT) as response:
            content = response.read(_MAX_BYTES)
    except (OSError, ValueError, http.client.HTTPException) as error:
        problem = f"the split list is missing, and downloading the standard one failed ({error})"
        raise DataError(problem, path=wanted, fix=fix) from error
    if not _is_standard(content, wanted.stem):
        raise DataError("the split list is missing, and the download has the wrong SHA-256", path=wanted, fix=fix)
    return content


def _is_standard(content: bytes, split: str) -> bool:
    return hashlib.sha256(content).hexdigest() == STANDARD_SHA256[split]
