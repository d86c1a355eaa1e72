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
    folder = root / ("testing" if split == "test" else "training")
    if not (folder / "velodyne").is_dir():
        fix = "unpack KITTI's Velodyne scans there, or correct DATA_CONFIG.DATA_PATH (data/README.md has the layout)"
        raise DataError("the folder is missing", path=folder / "velodyne", fix=fix)
    return folder


def list_path(root: Path, split: str) -> Path:
    return root / "ImageSets" / f"{split}.txt"


def split_frames(root: Path, split: str) -> list[str]:
    """From the split's list. Without one, `test` is all of `testing/`, and `train` and `val` are the standard ones."""
    path, scans = list_path(root, split), frames_folder(root, split) / "velodyne"
    if path.exists():
        frames = read_frame_list(path, scans)
    elif split == "test":
        frames, path = sorted(scan.stem for scan in scans.glob("[!.]*.bin")), scans
    elif split == "trainval":
        frames = split_frames(root, "train") + split_frames(root, "val")
    elif split in STANDARD_SHA256:
        frames = read_frame_list(_standard_list(path), scans)
    else:
        raise DataError("the split list is missing", path=path, fix="write it, with one frame number on each line")
    if not frames:
        raise DataError(f"the split {split} has no frames", path=path, fix="add some, or name another in DATA_SPLIT")
    return frames


def read_frame_list(path: Path, folder: Path) -> list[str]:
    """`folder` holds a file for each frame. It settles whether `8` means `000008`, as after a spreadsheet."""
    present, frames = {file.stem for file in folder.iterdir()}, []
    for row in read_rows(path):
        frame = re.sub(r"\.(bin|txt|png)$", "", " ".join(row.fields))
        if not is_plain_name(frame) or (len(row.fields) > 1 and frame not in present):
            raise row.error(f"{frame!r:.40} is not the name of a frame", "write one on each line, like 000008")
        frames.append(frame.zfill(6) if frame not in present and frame.zfill(6) in present else frame)
    if repeated := [frame for frame, count in Counter(frames).items() if count > 1]:
        log.warning(f"{path} lists {first_few(repeated)} more than once; each line counts as a frame")
    return frames


def is_plain_name(frame: str) -> bool:
    """Results are written under the frame's name, so it must not be a path."""
    return re.fullmatch(r"[^/\\:\0]{1,200}", frame) is not None


def _standard_list(wanted: Path) -> Path:
    cached = cache_folder() / "kitti_splits" / wanted.name
    if cached.is_file() and _is_standard(cached.read_bytes(), wanted.stem):
        return cached
    url = f"{os.environ.get('PCDET_SPLITS_URL', STANDARD_URL).rstrip('/')}/{wanted.name}"
    fix = f"fetch {url} on another machine and save it as this file, or write your own list of frame numbers there"
    try:
        with urllib.request.urlopen(url, timeout=_TIMEOUT) as response:
            content = response.read(_MAX_BYTES)
    except (OSError, ValueError, http.client.HTTPException) as error:
        problem = f"the split list is missing, and downloading the standard one failed ({error})"
        raise DataError(problem, path=wanted, fix=fix) from error
    if not _is_standard(content, wanted.stem):
        raise DataError("the split list is missing, and the download has the wrong SHA-256", path=wanted, fix=fix)
    path = wanted if is_writable(wanted.parent) else cached
    write_bytes(path, content)
    log.info(f"Downloaded the standard {wanted.stem} split to {path}")
    return path


def _is_standard(content: bytes, split: str) -> bool:
    return hashlib.sha256(content).hexdigest() == STANDARD_SHA256[split]
