"""One pass over a data set, which keeps a few numbers for each frame and each box."""

import hashlib
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch

from pcdet.checks.extremes import Magnitudes, measure_magnitudes
from pcdet.checks.label_conventions import count_readings
from pcdet.checks.scan_profile import spread_over
from pcdet.datasets.box_points import box_masks
from pcdet.datasets.cache.parallel import in_parallel
from pcdet.datasets.custom.conventions import LabelSettings
from pcdet.datasets.pipeline import Pipeline
from pcdet.datasets.scene import finite_points, within
from pcdet.datasets.source import Source
from pcdet.errors import DataError
from pcdet.ops import voxelize
from pcdet.ops.backend import on_the_host
from pcdet.structures.geometry import Array

_FRAMES_FOR_READINGS, _BOXES_FOR_READINGS = 300, 40  # the second in each of those frames


class ScanFacts(NamedTuple):
    index_: int
    fingerprint: bytes
    points: int
    in_range: int
    bounds: Array  # [2, 3]: of most points
    intensity: Array  # its median and its 99th percentile, or NaN
    magnitudes: Magnitudes
    voxels: int  # without the cap
    box_points: Array  # [boxes of CLASS_NAMES, 2]: the points in each, and those of them in the range
    box_in_range: Array  # [boxes of CLASS_NAMES] bool
    readings: Array | None


@dataclass(frozen=True)
class Survey:
    """Of one split."""

    source: Source
    pipeline: Pipeline
    boxes: Array  # [N, 7]: all labels
    names: Array  # [N] str
    scans: list[ScanFacts]
    unreadable: list[DataError]

    def frames(self, scans: Sequence[ScanFacts]) -> list[str]:
        return [self.source.frame_ids[scan.index_] for scan in scans]

    @property
    def convention(self) -> LabelSettings:
        return getattr(self.source.settings, "labels", LabelSettings())


def survey(source: Source, pipeline: Pipeline, most_scans: int | None = None) -> Survey:
    """All labels, and `most_scans` of the scans, evenly spread."""
    scanned = spread_over(len(source), most_scans or len(source))
    labels = [source.labels(index) for index in (range(len(source)) if source.has_index else scanned)]
    boxes, names = np.concatenate([own[0][:, :7] for own in labels]), np.concatenate([own[1] for own in labels])
    result = Survey(source, pipeline, boxes, names, [], [])
    detailed = {scanned[place] for place in spread_over(len(scanned), _FRAMES_FOR_READINGS)}

    def read(index: int) -> ScanFacts | DataError:
        try:
            return _facts(result, index, index in detailed)
        except DataError as error:
            return error

    with on_the_host():
        for facts in in_parallel(read, scanned, f"Checking {source.split}") if source.has_index else map(read, scanned):
            if isinstance(facts, DataError):
                result.unreadable.append(facts)
            else:
                result.scans.append(facts)
    return result


def _facts(own: Survey, index: int, with_readings: bool) -> ScanFacts:
    source, layout, bounds = own.source, own.pipeline.layout, own.source.settings.point_cloud_range
    scene = source.scene(index, finite_points(source.points(index)))
    points, boxes = scene.points, scene.boxes[np.isin(scene.names, source.class_names), :7]
    inside = within(points, bounds)
    some = points[:: 1 + len(points) // 5000] if len(points) else np.full((1, 9), np.nan)
    held = box_masks(points, boxes)
    features = source.settings.point_feature_encoding
    used = "intensity" in features.used_feature_list
    stored = own.convention.encode(boxes[:_BOXES_FOR_READINGS].astype(float))
    return ScanFacts(
        index,
        fingerprint=hashlib.sha256(some.tobytes()).digest(),
        points=len(points),
        in_range=int(inside.sum()),
        bounds=np.quantile(some[:, :3], [0.02, 0.98], axis=0),
        intensity=np.quantile(some[:, features.src_feature_list.index("intensity")] if used else np.nan, [0.5, 0.99]),
        magnitudes=measure_magnitudes(points, own.pipeline),
        voxels=len(voxelize(torch.from_numpy(points), layout.grid, 1, max(1, len(points))).counts)
        if layout.voxel_caps
        else 0,
        box_points=np.array([(np.count_nonzero(row), np.count_nonzero(row & inside)) for row in held], int).reshape(
            -1, 2
        ),
        box_in_range=within(boxes, bounds),
        readings=count_readings(points, stored) if with_readings else None,
    )
