"""What a component of a detector is, and how it is registered."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, ClassVar, NamedTuple, TypeVar

from torch import Tensor, nn

from pcdet.config.registry import Registry
from pcdet.errors import ConfigError
from pcdet.models.batch import Batch
from pcdet.models.postprocess.selection import Candidates, Detections
from pcdet.ops import VoxelGrid

C = TypeVar("C", bound=type)


class Stage(NamedTuple):
    channels: int
    stride: int


@dataclass(frozen=True)
class Layout:
    """The shape of the features between two components. It is known before any data is read."""

    class_names: tuple[str, ...]
    grid: VoxelGrid
    channels: int
    stride: int = 1  # voxels per cell along x and y
    multiple: int = 1  # the grid's cells along x and y must be a multiple of this
    scattered: bool = False  # a map whose cells of zeros are empty ones, and depend on no weight
    # Sparse features: their depth in cells, for a grid of a given depth. None: the same as the grid's.
    depth_for: Callable[[int], int] | None = None
    # The grid depths that the network accepts, and what to do instead of using one. None: any depth.
    depths: tuple[int, ...] | None = None
    depth_advice: str = ""
    # The most points in a voxel, and voxels in a frame. None if the batch has only points.
    voxel_caps: tuple[int, int] | None = None
    # For second stages.
    point_channels: int = 0  # of the scan; the detector fills it in
    stages: Mapping[str, Stage] = field(default_factory=dict)  # the keys of `multi_scale_3d_features`
    keypoint_channels: tuple[int, int] | None = None  # before their fusion, and after

    @property
    def map_size(self) -> tuple[int, int]:
        """The cells along x and y at this stride."""
        return max(1, self.grid.cells[0] // self.stride), max(1, self.grid.cells[1] // self.stride)

    def replace(self, **changes: Any) -> "Layout":
        return replace(self, **changes)

    def stage(self, name: str, where: str) -> Stage:
        if name not in self.stages:
            raise ConfigError(f"{where}: the backbone has no stage {name}", fix=f"use some of {list(self.stages)}")
        return self.stages[name]

    def needed_keypoints(self, head: str) -> tuple[int, int]:
        if self.keypoint_channels is None:
            raise ConfigError(f"{head} needs keypoints", fix="add a MODEL.PFE named VoxelSetAbstraction")
        return self.keypoint_channels

    def needing_voxels(self, encoder: str) -> "Layout":
        if not self.voxel_caps:
            fix = "use transform_points_to_voxels in DATA_PROCESSOR, not its placeholder"
            raise ConfigError(f"{encoder} needs voxels, but the data has none", fix=fix)
        return self


class Component(nn.Module):
    """Fills one slot of a detector. It is built as `Class(settings, layout)`, and keeps nothing between calls.

    `settings` is an instance of its nested `Settings` class, and `layout` describes its input. It passes the
    layout of its output to this constructor. `forward(batch)` adds its results to the batch and returns that.
    """

    def __init__(self, layout: Layout) -> None:
        super().__init__()
        self.layout = layout


class DenseHead(Component):
    """Ends the first stage. Its `forward(batch)` returns predictions of any type, which the methods below take."""

    selects_detections: ClassVar[bool] = False  # `decode` then does its own NMS, and returns each frame's
    mirrors: tuple[tuple[int, int], ...] = ()  # the signs of x and y in further copies that evaluation runs

    def normalisers(self, gt_boxes: Tensor) -> dict[str, Tensor]:
        """For losses that are divided by a count over the whole batch: that count for each frame, by name.

        The guarded step asks before it splits a batch, and gives each part the answer as `loss_normalisers`.
        """
        return {}

    def losses(self, predictions: Any, batch: Batch) -> dict[str, Tensor]:
        """Weighted scalar terms, each a mean over the frames. Training minimises their sum."""
        raise NotImplementedError

    def logged(self, predictions: Any) -> Mapping[str, Any]:
        """Further scalars for the log, which are no part of the loss."""
        return {}

    def decode(self, predictions: Any) -> Candidates | list[Detections]:
        raise NotImplementedError

    def candidates(self, predictions: Any) -> Candidates:
        """Every box, before any is dropped."""
        if isinstance(decoded := self.decode(predictions), Candidates):
            return decoded
        raise NotImplementedError

    def merge_mirrored(self, own: Any, mirrored: Sequence[Any]) -> Any:
        """The predictions for a batch and for each of its `mirrors`, as one."""
        raise NotImplementedError


# The MODEL keys in the order in which they run, and their prefixes in checkpoints.
SLOTS = {
    "VFE": "vfe",
    "BACKBONE_3D": "backbone_3d",
    "MAP_TO_BEV": "map_to_bev_module",
    "PFE": "pfe",
    "BACKBONE_2D": "backbone_2d",
    "DENSE_HEAD": "dense_head",
    "POINT_HEAD": "point_head",
    "ROI_HEAD": "roi_head",
}
REGISTRIES: dict[str, Registry[Component]] = {slot: Registry(f"{slot} component") for slot in SLOTS}


def register(slot: str, name: str | None = None) -> Callable[[C], C]:
    """A class decorator: `MODEL.<slot>.NAME` can then name the class."""
    if slot not in REGISTRIES:
        raise ConfigError(f"there is no slot named {slot}", fix=f"register in one of {', '.join(SLOTS)}")
    return REGISTRIES[slot].register(name)
