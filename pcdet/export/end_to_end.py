"""The three stages of a file that goes from a raw scan to its final boxes."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, cast

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves

from pcdet.datasets import Pipeline
from pcdet.datasets.conventions import GROUND_QUANTILE, MIDDLE_QUANTILES, POINTS_FOR_ORIGIN, ScanSettings
from pcdet.datasets.sequences.merging import LONGEST_LAG
from pcdet.datasets.transforms.processors import Grid, RangeMask, Shuffle, scattering_keys
from pcdet.errors import PcdetError
from pcdet.export.graph import check_exportable
from pcdet.io.scans.cloud import LARGEST_IN_FLOAT32
from pcdet.models import Batch, Detector
from pcdet.ops.voxels import voxelize
from pcdet.structures.geometry import wrap_angle


def coordinate_type(scans: ScanSettings) -> torch.dtype:
    """That of the file's points and boxes. Scans that may be in a map's coordinates need float64."""
    if scans.origin == "ground":
        return torch.float32
    if scans.origin == "each_scan" or max(map(abs, scans.origin)) > LARGEST_IN_FLOAT32:
        return torch.float64
    return torch.float32


class ToModelFrame(nn.Module):
    """What `Predictor.place` and the pipeline do to a scan before it is cut into voxels.

    It takes `[N, C]` with the columns of `src_feature_list`. It gives float32 `[M, used features]`, and the float64
    origin `[3]` that was subtracted.

    Raises:
        PcdetError: If the pipeline has a step that cannot be exported.
    """

    def __init__(self, pipeline: Pipeline, scans: ScanSettings) -> None:
        super().__init__()
        self._pipeline = pipeline
        self._scans = scans
        for step in pipeline._processors:
            if not isinstance(step, RangeMask | Shuffle | Grid) or not type(step).__module__.startswith("pcdet."):
                problem = f"DATA_PROCESSOR has the step {type(step).__name__}, which ONNX cannot hold"
                raise PcdetError(problem, fix="export without --end_to_end, and prepare the points yourself")

    def forward(self, points: Tensor) -> tuple[Tensor, Tensor]:
        settings = self._pipeline.settings
        mounting = self._scans.mounting
        xyz = points[:, :3].double()
        if mounting != type(mounting)():
            xyz = xyz @ torch.from_numpy(mounting.scale * mounting.level_from_sensor.T)
        origin = self._origin(xyz)

        columns = list((xyz - origin).float().unbind(1))
        for column, name in enumerate(settings.point_feature_encoding.src_feature_list[3:], start=3):
            columns.append(self._feature(points[:, column], name))
        placed = torch.stack(columns, dim=1)
        placed = self._as_lone_scan(placed[placed.isfinite().all(1)])[:, self._pipeline._used_columns]

        for step in self._pipeline._processors:
            if isinstance(step, RangeMask):
                placed = placed[_within(placed, settings.point_cloud_range, axes=2)]
            elif isinstance(step, Shuffle) and step.settings.shuffle_enabled.test:
                placed = placed[scattering_keys(torch.arange(placed.shape[0])).sort().indices]
        return placed, origin

    def _origin(self, xyz: Tensor) -> Tensor:
        if not isinstance(self._scans.origin, str):
            return torch.tensor(self._scans.origin, dtype=torch.float64)
        stride = (torch.ones(1, dtype=torch.int64) * xyz.shape[0] // POINTS_FOR_ORIGIN).clamp(min=1)
        is_sampled = (torch.arange(xyz.shape[0]).fmod(stride) == 0) & xyz.isfinite().all(1)
        ordered = torch.cat([xyz[is_sampled].sort(dim=0).values, xyz.new_zeros(1, 3)])  # the zeros serve no points

        shares = torch.tensor([*MIDDLE_QUANTILES, GROUND_QUANTILE], dtype=torch.float64)
        places = shares * (is_sampled.sum() - 1).clamp(min=0)
        below = ordered[places.long()]
        above = ordered[places.long() + (places > places.long())]
        low, high, ground = (below + (above - below) * (places - places.long())[:, None]).unbind()
        middle = (low[:2] + high[:2]) / 2
        if self._scans.origin == "ground":
            middle = torch.zeros_like(middle)
        return (100 * torch.cat([middle, ground[2:]])).round() / 100

    def _feature(self, values: Tensor, name: str) -> Tensor:
        """A feature that is NaN throughout is 0."""
        is_nan = values.isnan()
        if self._scans.intensity_range and name == "intensity":
            low, high = self._scans.intensity_range
            values = ((values.double() - low) / (high - low)).clamp(0, 1).where(~is_nan, math.nan)
        return values.float().where(_any(~is_nan), 0)

    def _as_lone_scan(self, points: Tensor) -> Tensor:
        """`adapt_lone_scan` of pcdet's data sets. The export's check would notice another one."""
        settings = self._pipeline.settings
        columns = list(points.unbind(1))
        if settings.point_feature_encoding.src_feature_list[-1] == "timestamp":  # or the number of a laser's ring
            columns[-1] = columns[-1].where(_any(columns[-1] != columns[-1].floor()), 0)

        sequence = getattr(settings, "sequence_config", None)
        if sequence is not None and sequence.enabled:
            marks = torch.stack(columns[-sequence.time_columns :], dim=1)
            present = torch.zeros(sequence.time_columns)
            is_unmarked = _any((marks < 0) | (marks > LONGEST_LAG))
            if sequence.onehot_timestamp:
                present = torch.eye(sequence.time_columns)[0]
                is_unmarked = _any(marks.sum(1) != 1)
            columns[-sequence.time_columns :] = present.where(is_unmarked, marks).unbind(1)
        for column in getattr(settings, "points_tanh_dim", ()):
            columns[column] = columns[column].tanh()
        return torch.stack(columns, dim=1)


class Network(nn.Module):
    """The voxeliser and the detector's own `forward`, on one frame's points `[M, C]` in the model's frame.

    It gives the boxes, their scores and their labels, best first. The last output is the head's raw predictions, for
    the export's check: they can be compared on scans in which nothing is found.
    """

    def __init__(self, model: Detector) -> None:
        super().__init__()
        check_exportable(model)
        if model.settings.post_processing.box_fusion:
            raise PcdetError("box fusion cannot be exported", fix="use NMS, or export without --end_to_end")
        self.model = model

    def forward(self, points: Tensor) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        layout = self.model.layout
        bounds = torch.tensor(layout.grid.point_range).view(2, 3)
        # An empty frame gets one point, so that no layer is ever without rows, and then loses its boxes.
        has_points = _any(_within(points, layout.grid.point_range, axes=3))
        stand_in = nn.functional.pad(bounds.mean(0).where(~has_points, bounds[0] - 1), (0, points.shape[1] - 3))
        points = torch.cat([points, stand_in[None]])

        batch: dict[str, Any] = {"batch_size": 1, "points": nn.functional.pad(points, (1, 0))}
        if layout.voxel_caps is not None:
            voxels = voxelize(points, layout.grid, *layout.voxel_caps)
            coords = nn.functional.pad(voxels.coords, (1, 0))
            batch.update(voxels=voxels.points, voxel_num_points=voxels.counts, voxel_coords=coords)
        with recorded_predictions(self.model) as predictions:
            [found], _ = self.model(cast(Batch, batch))

        order = found["pred_scores"].sort(descending=True, stable=True).indices
        order = order[has_points.expand_as(order)]
        return found["pred_boxes"][order], found["pred_scores"][order], found["pred_labels"][order], predictions[0]


class ToScanFrame(nn.Module):
    """What `Predictor.detect` does to boxes `[K, 7 or 9]`: it adds the origin, and undoes rotation and scale."""

    def __init__(self, scans: ScanSettings) -> None:
        super().__init__()
        self._scans = scans

    def forward(self, boxes: Tensor, origin: Tensor) -> Tensor:
        scale = self._scans.scale
        rotation = torch.from_numpy(self._scans.mounting.level_from_sensor)
        in_plane = rotation[:2, :2].float()
        heading = boxes[:, 6:7]
        if any(self._scans.rotation):
            x, y = (torch.cat([heading.cos(), heading.sin()], dim=1) @ in_plane).split(1, dim=1)
            heading = torch.atan2(y, x)
        parts = [(boxes[:, :3].double() + origin) @ rotation / scale, boxes[:, 3:6] / scale, wrap_angle(heading)]
        if boxes.shape[1] > 7:
            parts.append(boxes[:, 7:] @ in_plane / scale)
        return torch.cat([part.to(coordinate_type(self._scans)) for part in parts], dim=1)


@contextmanager
def recorded_predictions(model: Detector) -> Iterator[list[Tensor]]:
    """Yield a list that gets the dense head's floating-point outputs, as one vector for each of its calls."""
    recorded = []

    def record(head: nn.Module, inputs: object, predictions: object) -> None:
        tensors = [leaf for leaf in tree_leaves(predictions) if isinstance(leaf, Tensor) and leaf.is_floating_point()]
        recorded.append(torch.cat([tensor.flatten() for tensor in tensors]))

    assert model.dense_head is not None
    with model.dense_head.register_forward_hook(record):
        yield recorded


def _within(points: Tensor, point_range: tuple[float, ...], axes: int) -> Tensor:
    low, high = torch.tensor(point_range).view(2, 3)[:, :axes]
    return ((points[:, :axes] >= low) & (points[:, :axes] <= high)).all(1)


def _any(values: Tensor) -> Tensor:
    """By a sum, which ONNX defines for no values too."""
    return values.float().sum() > 0
