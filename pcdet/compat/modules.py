"""Modules that were written for OpenPCDet, in the slots of a detector.

They do not say what their output's shape is, so each is run once on a few made-up points.
"""

from collections.abc import Mapping, Sequence
from functools import cache, partial
from typing import Any

import numpy as np
import torch
from easydict import EasyDict
from torch import Tensor, nn

from pcdet.errors import ConfigError
from pcdet.models.batch import Batch, batch_to_device
from pcdet.models.component import DenseHead, Layout, Stage
from pcdet.models.grid_check import check_grid
from pcdet.models.postprocess.selection import Candidates, Detections
from pcdet.models.postprocess.tta import from_points

_OUTPUTS = {
    "VFE": ("pillar_features", "voxel_features"),
    "BACKBONE_3D": ("encoded_spconv_tensor", "multi_scale_2d_features"),
    "MAP_TO_BEV": ("spatial_features",),
    "BACKBONE_2D": ("spatial_features_2d",),
}
_GRID = ("grid_size", "voxel_size", "point_cloud_range")
_KEYWORDS = {
    "VFE": ("num_point_features", "depth_downsample_factor", *_GRID),
    "BACKBONE_3D": ("input_channels", *_GRID),
    "MAP_TO_BEV": ("grid_size",),
    "PFE": ("voxel_size", "point_cloud_range", "num_bev_features", "num_rawpoint_features"),
    "BACKBONE_2D": ("input_channels",),
    "DENSE_HEAD": ("input_channels", "num_class", "class_names", "predict_boxes_when_training", *_GRID),
}


class VFETemplate(nn.Module):
    def __init__(self, model_cfg: Any, **_: Any) -> None:
        super().__init__()
        self.model_cfg = model_cfg

    def get_output_feature_dim(self) -> int:
        raise NotImplementedError


class _Stage:
    """Our pillar modules use `pillar_coords`, and OpenPCDet's use `voxel_coords` with a z of 0."""

    def forward(self, batch: Any) -> Batch:
        if "pillar_coords" in batch:
            frame, y, x = batch["pillar_coords"].unbind(1)
            batch["voxel_coords"] = torch.stack([frame, 0 * frame, y, x], dim=1)
        batch = super().forward(batch)  # type: ignore[misc]
        if "pillar_features" in batch and "pillar_coords" not in batch:
            batch["pillar_coords"] = batch["voxel_coords"][:, [0, 2, 3]].int()
        return batch


class _Head:
    """It takes the loss at once and empties `forward_ret_dict`, so that nothing is kept between calls."""

    selects_detections, mirrors = True, ()
    normalisers, candidates = DenseHead.normalisers, DenseHead.candidates

    def forward(self: Any, batch: Any) -> Any:
        labels = {"gt_boxes": batch["gt_boxes"].clone()} if "gt_boxes" in batch else {}  # some heads write into them
        # They call `view`, and on a CPU our maps have their channels last in memory.
        maps = {key: batch[key].contiguous() for key in _OUTPUTS["BACKBONE_2D"] if key in batch}
        try:
            result = super().forward(batch | labels | maps)  # type: ignore[misc]
            return self.get_loss() if self.training else result
        finally:
            if isinstance(getattr(self, "forward_ret_dict", None), dict):
                self.forward_ret_dict.clear()

    def losses(self, predictions: tuple[Tensor, Mapping[str, Any]], batch: Batch) -> dict[str, Tensor]:
        return {"rpn_loss": predictions[0].reshape(())}

    def logged(self, predictions: tuple[Tensor, Mapping[str, Any]]) -> Mapping[str, Any]:
        return predictions[1]

    def decode(self, result: Mapping[str, Any]) -> Candidates | list[Detections]:
        if "final_box_dicts" in result:
            return result["final_box_dicts"]
        scores = result["batch_cls_preds"]
        return Candidates(result["batch_box_preds"], scores.logit() if result.get("cls_preds_normalized") else scores)


@cache
def _adapted(kind: type, is_head: bool) -> type:
    return type(kind.__name__, (_Head if is_head else _Stage, kind), {})


def adopt(kind: type, slot: str, block: Mapping[str, Any], data: Layout, earlier: Sequence[Any]) -> Any:
    """Build `kind` with OpenPCDet's keywords, after the `earlier` components. `data` is the detector's input."""
    if slot not in _KEYWORDS:
        problem = f"MODEL.{slot}: {kind.__name__} is in OpenPCDet's style, which this slot does not take yet"
        raise ConfigError(problem, fix="subclass one of pcdet's heads (docs/adding-a-model.md)")
    layout = earlier[-1].layout if earlier else data
    known = {
        **dict.fromkeys(("num_point_features", "input_channels", "num_bev_features"), layout.channels),
        "num_rawpoint_features": data.channels,
        "grid_size": np.array(layout.grid.cells),
        "voxel_size": list(layout.grid.voxel_size),
        "point_cloud_range": np.array(layout.grid.point_range, np.float32),
        "num_class": 1 if block.get("CLASS_AGNOSTIC") else len(layout.class_names),
        "class_names": list(layout.class_names),
        "predict_boxes_when_training": False,
        "depth_downsample_factor": None,
    }
    module = _adapted(kind, slot == "DENSE_HEAD")(model_cfg=EasyDict(block), **{k: known[k] for k in _KEYWORDS[slot]})
    if slot in _OUTPUTS:
        check_grid(layout)
        batch = _probe(nn.Sequential(*earlier, module), data)
        if (key := next((key for key in _OUTPUTS[slot] if key in batch), None)) is None:
            raise ConfigError(f"{kind.__name__} does not add {_OUTPUTS[slot][0]} to the batch", fix="make it do so")
        strides = batch.get("multi_scale_3d_strides", {})
        stages = {
            name: Stage(batch["multi_scale_3d_features"][name].features.shape[1], n) for name, n in strides.items()
        }
        layout = _layout_of(batch[key], layout).replace(stages=stages)
    module.layout = layout
    return module


@torch.no_grad()
def _probe(modules: nn.Sequential, data: Layout) -> Any:
    device = torch.device("cuda" if torch.cuda.is_available() else "cpu")  # such modules often assume a GPU
    points = torch.rand(64, 1 + data.channels, generator=torch.Generator().manual_seed(0))
    points[:, 0] = torch.arange(64) // 32
    points[:, 1:4] = points[:, 1:4] * torch.tensor(data.grid.extent) + torch.tensor(data.grid.point_range[:3])
    modes = {module: module.training for module in modules.modules()}
    try:
        return modules.to(device).eval()(batch_to_device(from_points(points, 2, data), device))
    finally:
        modules.cpu()
        for module, training in modes.items():
            module.training = training


def _layout_of(output: Any, layout: Layout) -> Layout:
    output = output["x_conv4"] if isinstance(output, dict) else output
    if isinstance(output, Tensor) and output.ndim == 2:
        return layout.replace(channels=output.shape[1])
    is_dense = isinstance(output, Tensor)
    channels = (output if is_dense else output.features).shape[1]
    shape = output.shape if is_dense else output.spatial_shape
    stride = max(1, round(layout.grid.cells[0] / shape[-1]))
    layout = layout.replace(channels=channels, stride=stride, multiple=int(np.lcm(layout.multiple, stride)))
    return layout if is_dense else layout.replace(depth_for=partial(_always, shape[0]))


def _always(depth: int, _: int) -> int:
    return depth
