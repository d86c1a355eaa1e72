"""Reads all labels of a user's folder, each file in the format that it turns out to have."""

import itertools
from collections import Counter
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import numpy as np

from pcdet.datasets.cache.parallel import read_all
from pcdet.datasets.custom.layout import EPISODE_FILE, TRACKLET_FILE, FrameFiles, find_frames
from pcdet.datasets.kitti.camera import Camera, read_camera
from pcdet.datasets.kitti.preparation import USUAL_IMAGE_SIZE, image_size
from pcdet.io.kitti_labels import read_objects
from pcdet.io.labels.boxes import Labels, as_labels
from pcdet.io.labels.text import has_label_header, read_text_labels
from pcdet.io.labels.tools import label_cloud_uses_degrees, read_episode, read_json_labels
from pcdet.io.labels.tracklets import read_tracklets
from pcdet.io.rows import read_rows
from pcdet.io.scans import scan_name

_MIN_KITTI_FIELDS = 14  # a line of plain text has about 8


class Frame(NamedTuple):
    """A frame with its labels as they are stored.

    Attributes:
        frame_id: The scan's name, after that of its recording if there are several.
        scan: Its file of points.
        label_file: The file that its labels come from, or None.
        labels: Its boxes and names in the file's convention, or None if it is unlabelled.
        tool: The labelling tool or format that the file looks like.
        camera: Its calibration, in the KITTI layout.
    """

    frame_id: str
    scan: Path
    label_file: Path | None
    labels: Labels | None
    tool: str = ""
    camera: Camera | None = None


@dataclass(frozen=True)
class Project:
    """A user's folder, as a labelling tool left it.

    Attributes:
        root: The folder.
        frames: All its frames, in natural order.
    """

    root: Path
    frames: list[Frame]

    @property
    def labelled(self) -> list[Frame]:
        """The frames that have labels, even if those are empty."""
        return [frame for frame in self.frames if frame.labels is not None]

    @property
    def tool(self) -> str:
        """What most label files look like, or `no` if there are none."""
        counts = Counter(frame.tool for frame in self.labelled)
        if not counts:
            return "no"
        return counts.most_common(1)[0][0]


def read_project(root: Path) -> Project:
    """Find the frames under a folder, and read their labels. No scan is read.

    Raises:
        DataError: If there is no scan, or label files are malformed.
    """
    found = find_frames(root)
    groups: dict[Path, list[FrameFiles]] = {}  # a file with a whole recording's labels is read once
    for files in found:
        groups.setdefault(files.label_file or files.scan, []).append(files)
    label_folders = {files.label_file.parent for files in found if files.label_file is not None}
    uses_degrees = {folder: label_cloud_uses_degrees(folder) for folder in label_folders}

    read_groups = read_all(lambda group: _read_group(group, uses_degrees), list(groups.values()), "Reading labels")
    by_id = {frame.frame_id: frame for frame in itertools.chain.from_iterable(read_groups)}
    return Project(root, [by_id[files.frame_id] for files in found])


def _read_group(group: list[FrameFiles], uses_degrees: dict[Path, bool]) -> list[Frame]:
    """Read the label file that these frames share."""
    path = group[0].label_file
    if path is None:
        return [Frame(*files, labels=None) for files in group]
    if path.name == EPISODE_FILE:
        episode = read_episode(path, [files.scan.name for files in group])
        return [Frame(*files, episode.get(files.scan.name), "Supervisely") for files in group]
    if path.name == TRACKLET_FILE:
        return _tracklet_frames(group, path)
    if path.suffix.lower() == ".json":
        tool, labels = read_json_labels(path, uses_degrees[path.parent])
        return [Frame(*files, labels, tool) for files in group]
    if _is_kitti_file(path):
        return [_kitti_frame(files, path) for files in group]
    return [Frame(*files, read_text_labels(path), "text") for files in group]


def _tracklet_frames(group: list[FrameFiles], path: Path) -> list[Frame]:
    """CVAT gives the fields of KITTI's raw format other meanings. Its exports are known by their PCD scans."""
    from_cvat = group[0].scan.suffix.lower() == ".pcd"
    if from_cvat:
        tool = "CVAT"
    else:
        tool = "KITTI raw"
    names = [scan_name(files.scan) for files in group]
    labels = read_tracklets(path, names, from_cvat)
    return [Frame(*files, labels.get(name), tool) for files, name in zip(group, names, strict=True)]


def _calibration_file(label_file: Path) -> Path:
    return label_file.parent.parent / "calib" / f"{label_file.stem}.txt"


def _is_kitti_file(path: Path) -> bool:
    """Long lines give KITTI's format away. An empty file counts as KITTI's if it has a calibration."""
    first_rows = list(itertools.islice(read_rows(path), 2))
    if not first_rows:
        return _calibration_file(path).is_file()
    has_long_lines = any(len(row.fields) >= _MIN_KITTI_FIELDS for row in first_rows)
    return has_long_lines and not has_label_header(path)


def _kitti_frame(files: FrameFiles, path: Path) -> Frame:
    """Outside KITTI's own layout, a file with no calibration is labelCloud's, whose values are in the LiDAR frame."""
    objects = read_objects(path)
    if _calibration_file(path).is_file() or path.parent.name == "label_2":
        camera = _camera_of(path)
        boxes = camera.lidar_boxes(objects)
    else:
        camera = None
        boxes = np.column_stack([objects.location, objects.dimensions[:, [0, 2, 1]], objects.rotation_y])
    entries = list(zip(objects.names.tolist(), boxes.tolist(), strict=True))
    return Frame(*files, as_labels(entries, path), "KITTI", camera)


def _camera_of(label_file: Path) -> Camera:
    images = label_file.parent.parent / "image_2"
    size = USUAL_IMAGE_SIZE
    if images.is_dir():
        size = image_size(images / f"{label_file.stem}.png")
    return read_camera(_calibration_file(label_file), size)
