"""Goes through a split once, and keeps a few numbers for each frame and each box."""

import hashlib
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch

from pcdet.checks.extremes import Magnitudes, measure_magnitudes
from pcdet.checks.ground import ground_normal
from pcdet.checks.label_conventions import count_points_by_convention
from pcdet.checks.subsampling import spread_over, thin
from pcdet.datasets import DataSettings, Pipeline, Source
from pcdet.datasets.box_points import box_masks
from pcdet.datasets.scene import within
from pcdet.errors import DataError
from pcdet.io.images import read_image_size
from pcdet.ops import VoxelGrid, voxelize
from pcdet.ops.backend import on_the_host
from pcdet.structures import Boxes, Camera
from pcdet.structures.cameras import inside_image
from pcdet.structures.geometry import Array

_QUICKLY_LABELLED_FRAMES = 10_000
_SAMPLED_POINTS = 5000  # of a scan, for its fingerprint and its quantiles
# Trying every convention is slow, and a sample tells as much.
_FRAMES_FOR_CONVENTIONS = 300
_BOXES_FOR_CONVENTIONS = 40  # in each of those frames


class CameraFacts(NamedTuple):
    """What is kept of one camera of a frame.

    Attributes:
        name: The camera's name.
        calibration: The file of its calibration, or an empty string.
        num_points: How many of the scan's points are in its image.
        error: Why the image cannot be read, or None.
    """

    name: str
    calibration: str
    num_points: int
    error: str | None


@dataclass(frozen=True)
class ScanFacts:
    """What is kept of one readable frame.

    Attributes:
        index: The frame's position in its source.
        frame_id: Its name, which a frame of the other split may have too.
        location: Where it is stored, which only the same frame shares.
        fingerprint: A hash of some of its points, which a copy under another name shares.
        num_points: How many points it has that are finite and in view.
        num_in_range: How many of those are in POINT_CLOUD_RANGE.
        bounds: `[2, 3]`, the lowest and highest corner of most points, or NaN.
        intensity: `[2]`, the median and the 99th percentile, or NaN if the model uses none.
        magnitudes: How large its features get.
        num_voxels: How many voxels it fills, without the cap. It is 0 for a model that takes no voxels.
        gt_boxes: The labels of CLASS_NAMES. Their fields are `num_points` for the points in each, `num_in_range` for
            those of them that are in the range, and `centre_in_range`.
        convention_counts: What `count_points_by_convention` gave for some labels, if this frame is in the sample.
        ground_normal: What `ground_normal` gave, likewise.
        cameras: Those that a CAMERA_CONFIG would load.
    """

    index: int
    frame_id: str
    location: str
    fingerprint: bytes
    num_points: int
    num_in_range: int
    bounds: Array
    intensity: Array
    magnitudes: Magnitudes
    num_voxels: int
    gt_boxes: Boxes[Array]
    convention_counts: Array | None
    ground_normal: Array | None
    cameras: list[CameraFacts]

    @property
    def is_sampled(self) -> bool:
        """Whether the frame is one of those that the slower checks look at."""
        return self.convention_counts is not None


@dataclass(frozen=True)
class Survey:
    """What is known of one split.

    Attributes:
        source: The split.
        pipeline: What its frames go through.
        labels: The labels `[N, 7]` with their `names`, also those that are of no class.
        has_all_labels: Whether those are of all frames, and not of a sample.
        scans: The facts of each scan that was read.
        unreadable: The error of each scan that could not be read.
    """

    source: Source
    pipeline: Pipeline
    labels: Boxes[Array]
    has_all_labels: bool
    scans: list[ScanFacts]
    unreadable: list[DataError]


def survey_split(source: Source, pipeline: Pipeline, max_scans: int | None = None) -> Survey:
    """Read a split's labels and scans.

    Args:
        source: The split.
        pipeline: What its frames go through.
        max_scans: How many scans to read, evenly spread. By default all. With a limit, the labels of a very large
            split are sampled too, and a source without an index gives only those of the scans that are read.
    """
    scanned = spread_over(len(source), max_scans or len(source))
    labelled = scanned
    if source.has_index and max_scans:
        labelled = spread_over(len(source), _QUICKLY_LABELLED_FRAMES)
    labels = _read_labels(source, labelled)
    tried_conventions = {scanned[position] for position in spread_over(len(scanned), _FRAMES_FOR_CONVENTIONS)}

    def read(index: int) -> ScanFacts | DataError:
        try:
            return _scan_facts(source, pipeline, index, try_conventions=index in tried_conventions)
        except DataError as error:
            return error

    with on_the_host():
        results = list(source.map_frames(read, scanned, f"Checking {source.split}"))
    scans = [result for result in results if isinstance(result, ScanFacts)]
    unreadable = [result for result in results if isinstance(result, DataError)]
    return Survey(source, pipeline, labels, len(labelled) == len(source), scans, unreadable)


def _read_labels(source: Source, indices: list[int]) -> Boxes[Array]:
    frames = []
    for index in indices:
        boxes, names = source.load_labels(index)
        frames.append(Boxes(boxes[:, :7], names=names))
    return Boxes.concatenate(frames)


def _scan_facts(source: Source, pipeline: Pipeline, index: int, try_conventions: bool) -> ScanFacts:
    settings = source.settings
    scene = source.load(index)
    points = scene.points
    gt_boxes = scene.boxes[np.isin(scene.names, source.class_names), :7]
    is_in_range = within(points, settings.point_cloud_range)

    sample = thin(points, _SAMPLED_POINTS)
    if len(sample) == 0:  # so that its quantiles are NaN
        sample = np.full((1, settings.columns), np.nan)

    num_voxels = 0
    if pipeline.layout.voxel_caps is not None:
        num_voxels = count_voxels(points, pipeline.layout.grid)

    convention_counts = None
    normal = None
    if try_conventions:
        in_metres = settings.label_settings.model_copy(update={"scale": 1})
        stored_boxes = in_metres.encode(gt_boxes[:_BOXES_FOR_CONVENTIONS].astype(float))
        convention_counts = count_points_by_convention(points, stored_boxes)
        if settings.has_conventions:
            normal = ground_normal(points[:, :3])

    cameras = []
    if settings.camera_settings is not None:
        cameras = [_camera_facts(camera, points) for camera in scene.cameras]

    return ScanFacts(
        index=index,
        frame_id=source.frame_ids[index],
        location=source.location(index),
        fingerprint=hashlib.sha256(sample.tobytes()).digest(),
        num_points=len(points),
        num_in_range=int(is_in_range.sum()),
        bounds=np.quantile(sample[:, :3], [0.02, 0.98], axis=0),
        intensity=_intensity_quantiles(sample, settings),
        magnitudes=measure_magnitudes(points, pipeline),
        num_voxels=num_voxels,
        gt_boxes=_with_point_counts(gt_boxes, points, is_in_range, settings),
        convention_counts=convention_counts,
        ground_normal=normal,
        cameras=cameras,
    )


def _camera_facts(camera: Camera, points: Array) -> CameraFacts:
    """Of an image's file, only the header is read."""
    facts = CameraFacts(camera.name, str(camera.calibration_file or ""), 0, None)
    if camera.image is None:
        return facts._replace(error=f"there is no camera {camera.name}")
    if isinstance(camera.image, Path):
        try:
            width, height = read_image_size(camera.image)
        except DataError as error:
            return facts._replace(error=f"{error.path}: {error.problem}")
    else:
        height, width, _ = camera.image.shape
    return facts._replace(num_points=int(inside_image(camera.project(points), width, height).sum()))


def _intensity_quantiles(points: Array, settings: DataSettings) -> Array:
    features = settings.point_feature_encoding
    if "intensity" not in features.used_feature_list:
        return np.full(2, np.nan)
    return np.quantile(points[:, features.src_feature_list.index("intensity")], [0.5, 0.99])


def count_voxels(points: Array, grid: VoxelGrid) -> int:
    """How many voxels of a grid the float32 `points: [N, 3 or more]` fill."""
    no_cap = max(1, len(points))
    return len(voxelize(torch.from_numpy(points), grid, 1, no_cap).counts)


def _with_point_counts(gt_boxes: Array, points: Array, is_in_range: Array, settings: DataSettings) -> Boxes[Array]:
    num_points = np.zeros(len(gt_boxes), int)
    num_in_range = np.zeros(len(gt_boxes), int)
    for row, is_in_box in enumerate(box_masks(points, gt_boxes)):
        num_points[row] = np.count_nonzero(is_in_box)
        num_in_range[row] = np.count_nonzero(is_in_box & is_in_range)
    centre_in_range = within(gt_boxes, settings.point_cloud_range)
    return Boxes(gt_boxes, num_points=num_points, num_in_range=num_in_range, centre_in_range=centre_in_range)
