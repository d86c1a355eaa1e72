"""Reads a few of a folder's scans, and finds from them how its files are to be understood."""

import dataclasses
import math
from collections import Counter
from collections.abc import Sequence
from typing import Literal, NamedTuple

import numpy as np

from pcdet.checks.ground import common_tilt, ground_normal, levelling_angles, tilt_degrees
from pcdet.checks.label_conventions import (
    MEANINGS,
    better_convention,
    changed_flags,
    count_points_by_convention,
    sideways_remedy,
)
from pcdet.checks.object_shapes import vehicles_are_wider_than_long
from pcdet.checks.subsampling import thin
from pcdet.console import log
from pcdet.datasets.cache.parallel import in_parallel
from pcdet.datasets.conventions import LabelSettings, ScanSettings
from pcdet.datasets.custom.project import Frame
from pcdet.datasets.mounting import Mounting
from pcdet.errors import DataError, raise_together
from pcdet.io.labels.boxes import Labels
from pcdet.io.scans import Cloud, FieldNames, read_cloud
from pcdet.structures import Boxes
from pcdet.structures.geometry import Array

Origin = list[float] | Literal["each_scan"]  # the value of DATA_CONFIG.SCANS.ORIGIN

_MAX_POINTS = 300_000  # kept of each scan
_MAX_BOXES = 100  # of each scan, for judging the convention
_VOTING_FILES = 9
_USUAL_MAX_INTENSITIES = (1, 100, 255, 1023, 4095, 65535)  # of sensors


class SampledScan(NamedTuple):
    """A labelled frame whose scan has been read.

    Attributes:
        frame: Its files and labels.
        cloud: Its finite points, thinned, with no field but their intensity.
        centre: `[3]`, the middle of the points at the height of the ground.
    """

    frame: Frame
    cloud: Cloud
    centre: Array

    @classmethod
    def of(cls, frame: Frame, cloud: Cloud) -> "SampledScan":
        """Find the centre."""
        return cls(frame, cloud, ScanSettings.model_validate({"ORIGIN": "each_scan"}).origin_of(cloud))

    def mounted(self, mounting: Mounting) -> "SampledScan":
        """The same scan, scaled and turned."""
        return self.of(self.frame, dataclasses.replace(self.cloud, xyz=mounting.level_points(self.cloud.xyz)))

    def centred(self, stored_boxes: Array, label_scale: float) -> tuple[Array, Array]:
        """The points as float32, and boxes `[M, 7]` in metres, around the centre. Survey coordinates need that."""
        boxes = stored_boxes.copy()
        boxes[:, :6] *= label_scale
        return (self.cloud.xyz - self.centre).astype(np.float32), subtract_origin(boxes, self.centre)


def labels_of(frame: Frame) -> Labels:
    """The labels of a frame that is known to have some, as they are stored."""
    assert frame.labels is not None
    return frame.labels


def decoded_labels(frames: Sequence[Frame], convention: LabelSettings) -> Boxes[Array]:
    """All labels of some frames with their `names`, in metres, in the sensor's frame."""
    labels = [labels_of(frame) for frame in frames]
    return Boxes.concatenate([Boxes(convention.decode(frame.boxes), names=frame.names) for frame in labels])


def subtract_origin(boxes: Array, origin: Array) -> Array:
    """Move `boxes: [M, 7]` into the frame whose origin is at `origin: [3]`."""
    return boxes - np.pad(origin, (0, 4))


def guess_bin_columns(frames: Sequence[Frame]) -> int | None:
    """How many values a point has in the `.bin` files, which do not say. It is what most of a few files suggest."""
    bin_files = [frame.scan for frame in frames if frame.scan.suffix.lower() == ".bin"]
    votes = Counter[int]()
    for path in bin_files[:_VOTING_FILES]:
        try:
            cloud = read_cloud(path)
        except DataError:
            continue
        votes[3 + len(cloud.fields)] += 1
    if not votes:
        return None
    [(columns, _)] = votes.most_common(1)
    return columns


def read_scans(frames: Sequence[Frame], columns: int | None, names: FieldNames) -> list[SampledScan]:
    """Read the frames' scans. One that is unreadable or empty is left out with a warning.

    Raises:
        DataError: If more than half are.
    """

    def read(frame: Frame) -> SampledScan | DataError:
        try:
            return _read_scan(frame, columns, names)
        except DataError as error:
            return error

    results = list(in_parallel(read, frames, "Reading scans"))
    errors = [result for result in results if isinstance(result, DataError)]
    if 2 * len(errors) > len(results):
        raise_together(errors)
    for error in errors[:3]:
        log.warning(str(error))
    return [result for result in results if isinstance(result, SampledScan)]


def _read_scan(frame: Frame, columns: int | None, names: FieldNames) -> SampledScan:
    whole = read_cloud(frame.scan, columns, names)
    rows = thin(np.flatnonzero(np.isfinite(whole.xyz).all(1)), _MAX_POINTS)
    if len(rows) == 0:
        raise DataError("the scan has no finite point", path=frame.scan, fix="export it again")
    fields = {}
    if "intensity" in whole.fields:
        fields["intensity"] = whole.fields["intensity"][rows]
    return SampledScan.of(frame, Cloud(whole.xyz[rows], fields, inferred_names=whole.inferred_names))


def common_names(scans: Sequence[SampledScan]) -> FieldNames:
    """The titles of the coordinates' columns, if they had to be worked out and are the same in all scans."""
    names = scans[0].cloud.inferred_names
    if all(scan.cloud.inferred_names == names for scan in scans):
        return dict(names)
    return {}


def find_convention(scans: Sequence[SampledScan], frames: Sequence[Frame], label_scale: float) -> LabelSettings:
    """The convention under which the labels hold their points: pcdet's own, unless another is clearly better.

    Args:
        scans: Some scans, in metres.
        frames: All labelled frames.
        label_scale: The metres in a unit of the labels.
    """
    counts = []
    for scan in scans:
        xyz, boxes = scan.centred(labels_of(scan.frame).boxes[:_MAX_BOXES], label_scale)
        counts.append(count_points_by_convention(xyz, boxes))

    convention = LabelSettings()
    better = better_convention(counts, convention)
    if better is not None:
        meanings = " and ".join(MEANINGS[key] for key in changed_flags(convention, better.convention))
        log.info(f"The labels fit best if {meanings}: {better.fit:.0%} of their points, not {better.fit_before:.0%}")
        convention = better.convention
    convention = convention.model_copy(update={"scale": label_scale})

    if vehicles_are_wider_than_long(decoded_labels(frames, convention)):
        key, value = sideways_remedy(counts, convention)
        log.info(f"The vehicles are wider than long, which LABELS.{key} puts right")
        convention = convention.model_copy(update={key.lower(): value})
    return convention


def find_rotation(scans: Sequence[SampledScan], boxes: Array) -> tuple[float, float, float]:
    """The roll, pitch and yaw that level the ground. `boxes: [M, 7]` are all labels, in the scans' frame."""
    normal = common_tilt([ground_normal(scan.cloud.xyz) for scan in scans], boxes)
    if normal is None:
        return 0, 0, 0
    log.info(f"The ground is tilted by {tilt_degrees(normal):.1f} degrees, so the scans are levelled")
    return levelling_angles(normal)


def find_origin(scans: Sequence[SampledScan], boxes: Array) -> Origin:
    """The sensor, if the scans lie around it; else their common middle; else each scan's middle.

    z is the ground, on which `boxes: [M, 7]` stand.
    """
    scan_width = float(np.median([_width(scan.cloud) for scan in scans]))
    centres = np.array([scan.centre[:2] for scan in scans])
    is_around_the_sensor = np.linalg.norm(centres, axis=1).max() < 2 * scan_width
    is_scattered = np.ptp(centres, axis=0).max() > scan_width / 2
    if is_scattered and not is_around_the_sensor:
        return "each_scan"

    bottoms = boxes[:, 2] - boxes[:, 5] / 2
    ground = round(float(np.median(bottoms)), 2)
    if is_around_the_sensor:
        return [0, 0, ground]
    x, y = np.median(centres, axis=0).tolist()
    return [round(x, 1), round(y, 1), ground]


def _width(cloud: Cloud) -> float:
    """How far nearly all points spread, along x or y."""
    ends = np.quantile(cloud.xyz[:, :2], [0.01, 0.99], axis=0)
    return np.ptp(ends, axis=0).max()


def find_intensity_range(scans: Sequence[SampledScan]) -> list[float] | None:
    """The intensities that are to become 0 and 1. None if most scans have no intensity, or it never varies."""
    intensities = [thin(scan.cloud.fields["intensity"], 20_000) for scan in scans if scan.cloud.fields]
    if 2 * len(intensities) <= len(scans):
        return None
    pooled = np.concatenate(intensities, dtype=float)
    pooled = pooled[np.isfinite(pooled)]
    if len(pooled) == 0:
        return None
    low, high = np.quantile(pooled, [0.001, 0.999]).tolist()
    if high <= low:
        return None

    # A sensor's whole range also suits the scans that were not sampled.
    if 0 <= low < high / 2:
        for maximum in _USUAL_MAX_INTENSITIES:
            if maximum / 2 <= high <= maximum:
                return [0, maximum]
    digits = 2 - math.floor(math.log10(high - low))
    return [round(low, digits), round(high, digits)]
