"""Modules that were written for OpenPCDet, in the slots of a detector.

Such a module takes OpenPCDet's keywords and does not say what its output's shape is. So it is built with those
keywords, and run once on a few made-up points to find its layout.
"""

import inspect
import math
from collections.abc import Collection, Mapping, Sequence
from functools import cache, partial
from typing import Any

import numpy as np
import torch
from easydict import EasyDict
from torch import Tensor, nn

from pcdet.console import log
from pcdet.errors import ConfigError
from pcdet.models.batch import Batch, batch_to_device
from pcdet.models.component import DenseHead
from pcdet.models.grid_check import check_grid
from pcdet.models.layout import Layout, Stage
from pcdet.models.postprocess.selection import Candidates, Detections
from pcdet.models.postprocess.tta import from_points
from pcdet.models.run_order import Call, Role
from pcdet.models.vfe.pillars import as_voxel_coords

# The keys under which a module may leave its main output, from the last that a detector makes to the first.
_FEATURE_KEYS = (
    "spatial_features_2d",
    "spatial_features",
    "encoded_spconv_tensor",
    "multi_scale_2d_features",
    "pillar_features",
    "voxel_features",
    "point_features",
)
_OUTPUTS = {
    "VFE": ("pillar_features", "voxel_features"),
    "BACKBONE_3D": _FEATURE_KEYS,
    "MAP_TO_BEV": ("spatial_features", "spatial_features_2d"),
    "BACKBONE_2D": ("spatial_features_2d",),
}
# The keywords that OpenPCDet passes to a constructor in each slot, besides `model_cfg`.
_GRID_KEYWORDS = ("grid_size", "voxel_size", "point_cloud_range")
_KEYWORDS = {
    "VFE": ("num_point_features", "depth_downsample_factor", *_GRID_KEYWORDS),
    "BACKBONE_3D": ("input_channels", *_GRID_KEYWORDS),
    "MAP_TO_BEV": ("grid_size",),
    "PFE": ("voxel_size", "point_cloud_range", "num_bev_features", "num_rawpoint_features"),
    "BACKBONE_2D": ("input_channels",),
    "DENSE_HEAD": ("input_channels", "num_class", "class_names", "predict_boxes_when_training", *_GRID_KEYWORDS),
}
_TRANSLATED = "_pillar_coords_from_voxel_coords"  # a key of the batch: translating these back would lose the z
_PROBE_FRAMES = 2
_PROBE_POINTS_PER_FRAME = 32


class VFETemplate(nn.Module):
    """The base class of voxel encoders that are written for OpenPCDet.

    Args:
        model_cfg: The config's MODEL.VFE block, with its keys as attributes.
        **_: OpenPCDet's other keywords, which are ignored.

    Attributes:
        model_cfg: That block.
    """

    def __init__(self, model_cfg: Any, **_: Any) -> None:
        super().__init__()
        self.model_cfg = model_cfg

    def get_output_feature_dim(self) -> int:
        """Give the width of the encoder's output. pcdet measures that itself, and does not call this.

        Returns:
            The number of channels.
        """
        raise NotImplementedError


class _FeatureAdapter:
    """Goes before a module's class, and translates pillars' coordinates.

    pcdet's pillar modules use `pillar_coords`, and OpenPCDet's use `voxel_coords`, whose z may be 0 or not.
    """

    def forward(self, batch: Any) -> Batch:
        pillars = batch.get("pillar_coords")
        if pillars is not None and pillars is not batch.get(_TRANSLATED):
            batch["voxel_coords"] = as_voxel_coords(pillars)
        voxels = batch.get("voxel_coords")
        batch = super().forward(batch)  # type: ignore[misc]

        has_new_rows = pillars is None or batch.get("voxel_coords", voxels) is not voxels
        if "pillar_features" in batch and batch.get("pillar_coords") is pillars and has_new_rows:
            frame, _, y, x = batch["voxel_coords"].int().unbind(1)
            batch["pillar_coords"] = batch[_TRANSLATED] = torch.stack([frame, y, x], dim=1)
        return batch


class _HeadAdapter:
    """Goes before a head's class, and gives it the methods of a `DenseHead`.

    OpenPCDet's heads keep their predictions in `forward_ret_dict` until `get_loss()` is called. This takes the loss at
    once and empties that dict, so that nothing is kept between calls.
    """

    selects_detections = True
    mirrors = ()
    normalisers = DenseHead.normalisers
    candidates = DenseHead.candidates

    def forward(self: Any, batch: Any) -> Any:
        batch = batch.copy()
        if "gt_boxes" in batch:  # some heads write into them
            batch["gt_boxes"] = batch["gt_boxes"].clone()
        if "spatial_features_2d" in batch:  # they call `view`, and on a CPU our maps have their channels last in memory
            batch["spatial_features_2d"] = batch["spatial_features_2d"].contiguous()
        try:
            result = super().forward(batch)  # type: ignore[misc]
            if self.training:
                return self.get_loss()
            return result
        finally:
            if isinstance(getattr(self, "forward_ret_dict", None), dict):
                self.forward_ret_dict.clear()

    def losses(self, predictions: tuple[Tensor, Mapping[str, Any]], batch: Batch) -> dict[str, Tensor]:
        loss, _ = predictions
        return {"rpn_loss": loss.reshape(())}

    def logged(self, predictions: tuple[Tensor, Mapping[str, Any]]) -> Mapping[str, Any]:
        _, scalars = predictions
        return scalars

    def decode(self, result: Mapping[str, Any]) -> Candidates | list[Detections]:
        if "final_box_dicts" in result:
            return result["final_box_dicts"]
        logits = result["batch_cls_preds"]
        if result.get("cls_preds_normalized"):
            logits = logits.logit()
        return Candidates(result["batch_box_preds"], logits)


def adopt(
    kind: type,
    slot: str,
    block: Mapping[str, Any],
    layout: Layout,
    data: Layout,
    earlier: Sequence[tuple[Call, nn.Module]],
    read_next: Collection[str],
) -> nn.Module:
    """Build a module that was written for OpenPCDet, so that the detector can use it as a component.

    Args:
        kind: The module's class.
        slot: The slot that it fills.
        block: That slot's block of the config.
        layout: The layout of its input.
        data: The layout of the detector's input.
        earlier: The components of the earlier slots, each with the way that it is called.
        read_next: The keys that the next component is built to read. If the module gives one, that is its output.

    Returns:
        The module, with the layout of its output as `layout`.

    Raises:
        ConfigError: If the slot takes no such modules, or the module does not give the slot's output.
    """
    if slot not in _KEYWORDS:
        problem = f"MODEL.{slot}: {kind.__name__} is in OpenPCDet's style, which this slot does not take yet"
        raise ConfigError(problem, fix="subclass `Component` or one of pcdet's heads (docs/adding-a-model.md)")
    values = _keyword_values(block, layout, data)
    named = inspect.signature(kind).parameters  # forks pass further keywords, such as `class_names`
    keywords = {name: value for name, value in values.items() if name in _KEYWORDS[slot] or name in named}
    module = _adapted_class(kind, slot)(model_cfg=EasyDict(block), **keywords)
    if slot != "DENSE_HEAD" and hasattr(module, "get_loss"):
        log.warning(f"MODEL.{slot}: {kind.__name__} has a get_loss, which is never called. See docs/porting-a-fork.md.")
    if slot in _OUTPUTS:
        check_grid(layout)
        before, batch = _probe(_runnable(earlier), module, data)
        given = [key for key in _OUTPUTS[slot] if key in batch]
        if not given:
            problem = f"{kind.__name__} adds none of {', '.join(_OUTPUTS[slot])} to the batch"
            raise ConfigError(problem, fix="make it do so")
        key = min(given, key=lambda key: (batch[key] is before.get(key), key not in read_next))
        layout = _output_layout(batch, key, layout, slot)
    module.layout = layout
    return module


@cache
def _adapted_class(kind: type, slot: str) -> type:
    """A subclass with the same name and attributes, so that the keys in checkpoints are OpenPCDet's."""
    if slot == "DENSE_HEAD":
        return type(kind.__name__, (_HeadAdapter, kind), {})
    return type(kind.__name__, (_FeatureAdapter, kind), {})


def _keyword_values(block: Mapping[str, Any], layout: Layout, data: Layout) -> dict[str, Any]:
    """The values of all of OpenPCDet's keywords, in the types that it uses."""
    num_class = len(layout.class_names)
    if block.get("CLASS_AGNOSTIC"):
        num_class = 1
    return {
        "num_point_features": layout.channels,
        "input_channels": layout.channels,
        "num_bev_features": layout.channels,
        "num_rawpoint_features": data.channels,
        "grid_size": np.array(layout.grid.cells),
        "voxel_size": list(layout.grid.voxel_size),
        "point_cloud_range": np.array(layout.grid.point_range, np.float32),
        "num_class": num_class,
        "class_names": list(layout.class_names),
        "predict_boxes_when_training": False,
        "depth_downsample_factor": None,
    }


def _runnable(earlier: Sequence[tuple[Call, nn.Module]]) -> list[nn.Module]:
    """The earlier components that add to the batch, apart from those that wait for a second stage or a head's boxes."""
    later_keys = {"candidates", "rois", "roi_labels"}
    components = []
    for call, component in earlier:
        if call.role is Role.DENSE_HEAD or later_keys.intersection(call.needs):
            later_keys.update(call.gives)
        else:
            components.append(component)
    return components


@torch.no_grad()
def _probe(earlier: Sequence[nn.Module], last: nn.Module, data: Layout) -> tuple[Mapping[str, Any], Mapping[str, Any]]:
    """A batch of made-up points before and after the `last` component. All are left on the CPU, in their modes."""
    chain = nn.Sequential(nn.Sequential(*earlier), last)
    modes = {module: module.training for module in chain.modules()}
    device = torch.device("cpu")
    if torch.cuda.is_available():  # such modules often assume a GPU
        device = torch.device("cuda")
    batch = from_points(_made_up_points(data), _PROBE_FRAMES, data)
    try:
        before = chain.to(device).eval()[0](batch_to_device(batch, device))
        return before, last(dict(before))
    finally:
        chain.cpu()
        for module, training in modes.items():
            module.training = training


def _made_up_points(data: Layout) -> Tensor:
    """`[P, 1 + C]`, spread over the range. A separate generator leaves the draws of the weights as they are."""
    count = _PROBE_FRAMES * _PROBE_POINTS_PER_FRAME
    points = torch.rand(count, 1 + data.channels, generator=torch.Generator().manual_seed(0))
    points[:, 0] = torch.arange(count) // _PROBE_POINTS_PER_FRAME
    points[0, 1:4] = 1 - 0.5 / torch.tensor(data.grid.cells)  # the last cell, which shows the size of an output's grid
    points[:, 1:4] = points[:, 1:4] * torch.tensor(data.grid.extent) + torch.tensor(data.grid.point_range[:3])
    return points


def _output_layout(batch: Mapping[str, Any], key: str, layout: Layout, slot: str) -> Layout:
    """Measure the layout of a module's output under `key`, given that of its input."""
    stages = {}
    for name, stride in batch.get("multi_scale_3d_strides", {}).items():
        stages[name] = Stage(batch["multi_scale_3d_features"][name].features.shape[1], stride)
    layout = layout.replace(stages=stages)

    if "point_features" in batch and "point_coords" in batch and slot == "BACKBONE_3D":
        width = batch["point_features"].shape[1]
        layout = layout.replace(keypoint_channels=(width, width), point_key="point_coords")

    output = batch[key]
    if isinstance(output, dict):  # PillarNet's maps, of which this one has the backbone's stride
        output = output["x_conv4"]
    if not isinstance(output, Tensor):
        shape = output.spatial_shape
        layout = layout.replace(channels=output.features.shape[1], depth_for=partial(_fixed_depth, shape[0]))
        return _with_width(layout, shape[-1])
    layout = layout.replace(channels=output.shape[1])
    if output.ndim > 2:
        return _with_width(layout, output.shape[-1])
    if slot == "VFE" or key == "point_features" or len(batch.get("voxel_coords", ())) != len(output) or not len(output):
        return layout
    _, depth, _, cells = (batch["voxel_coords"].amax(0).long() + 1).tolist()  # a backbone may have merged voxels
    return _with_width(layout.replace(depth_for=partial(_fixed_depth, depth)), cells)


def _with_width(layout: Layout, cells: int) -> Layout:
    """The layout of features that have so many cells along x."""
    stride = max(1, round(layout.grid.cells[0] / cells))
    return layout.replace(stride=stride, multiple=math.lcm(layout.multiple, stride))


def _fixed_depth(depth: int, grid_depth: int) -> int:
    """The depth that was measured. How it would follow another grid's is not known."""
    return depth
