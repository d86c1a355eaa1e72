"""Reads all labels of a folder, each file by what it turns out to be."""

import itertools
from collections import Counter
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import numpy as np

from pcdet.datasets.cache.parallel import read_all
from pcdet.datasets.custom.layout import EPISODE_FILE, TRACKLET_FILE, Entry, find_frames
from pcdet.datasets.kitti.camera import Camera, read_camera
from pcdet.datasets.kitti.preparation import USUAL_IMAGE_SIZE, image_size
from pcdet.io.kitti_labels import read_objects
from pcdet.io.labels.boxes import Labels, as_labels
from pcdet.io.labels.text import read_text_labels
from pcdet.io.labels.tools import label_cloud_uses_degrees, read_episode, read_json_labels
from pcdet.io.labels.tracklets import read_tracklets
from pcdet.io.rows import read_rows
from pcdet.io.scans import scan_name


class Frame(NamedTuple):
    frame_id: str
    scan: Path
    label_file: Path | None
    labels: Labels | None
    tool: str = ""
    camera: Camera | None = None  # in the KITTI layout


@dataclass(frozen=True)
class Project:
    root: Path
    frames: list[Frame]

    @property
    def labelled(self) -> list[Frame]:
        return [frame for frame in self.frames if frame.labels is not None]

    @property
    def tool(self) -> str:
        """What most label files look like."""
        return max(counts := Counter(frame.tool for frame in self.labelled), key=counts.__getitem__, default="no")


def read_project(root: Path) -> Project:
    groups: dict[Path, list[Entry]] = {}
    for entry in (entries := find_frames(root)):
        groups.setdefault(entry.labels or entry.scan, []).append(entry)
    folders = {entry.labels.parent for entry in entries if entry.labels}
    degrees = {folder: label_cloud_uses_degrees(folder) for folder in folders}
    read = read_all(lambda group: _read(group, degrees), list(groups.values()), "Reading labels")
    frames = {frame.frame_id: frame for group in read for frame in group}
    return Project(root, [frames[entry.frame_id] for entry in entries])


def _read(entries: list[Entry], degrees: dict[Path, bool]) -> list[Frame]:
    """The `entries` share a label file."""
    first, path = entries[0], entries[0].labels
    if path is None:
        return [Frame(*first, None)]
    if path.name == EPISODE_FILE:
        episode = read_episode(path, [entry.scan.name for entry in entries])
        return [Frame(*entry, episode.get(entry.scan.name), "Supervisely") for entry in entries]
    if path.name == TRACKLET_FILE:
        names, from_cvat = [scan_name(entry.scan) for entry in entries], first.scan.suffix.lower() == ".pcd"
        tracks, tool = read_tracklets(path, names, from_cvat), "CVAT" if from_cvat else "KITTI raw"
        return [Frame(*entry, tracks.get(name), tool) for entry, name in zip(entries, names, strict=True)]
    if path.suffix.lower() == ".json":
        tool, labels = read_json_labels(path, degrees[path.parent])
        return [Frame(*entry, labels, tool) for entry in entries]
    calib = path.parent.parent / "calib" / f"{path.stem}.txt"
    rows = list(itertools.islice(read_rows(path), 2))
    if not (any(len(row.fields) >= 14 for row in rows) or (not rows and calib.is_file())):
        return [Frame(*entry, read_text_labels(path), "text") for entry in entries]
    return [_kitti_frame(entry, path, calib) for entry in entries]


def _kitti_frame(entry: Entry, path: Path, calib: Path) -> Frame:
    """Outside KITTI's own layout, a file with no calibration is labelCloud's, whose values are in the LiDAR frame."""
    objects, camera = read_objects(path), None
    if calib.is_file() or path.parent.name == "label_2":
        image = path.parent.parent / "image_2" / f"{path.stem}.png"
        camera = read_camera(calib, image_size(image) if image.parent.is_dir() else USUAL_IMAGE_SIZE)
        boxes = camera.lidar_boxes(objects)
    else:
        boxes = np.column_stack([objects.location, objects.dimensions[:, [0, 2, 1]], objects.rotation_y])
    labels = as_labels(list(zip(objects.names.tolist(), boxes.tolist(), strict=True)), path)
    return Frame(*entry, labels, "KITTI", camera)
