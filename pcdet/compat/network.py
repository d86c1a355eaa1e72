"""The detector under OpenPCDet's names, for its scripts."""

import warnings
from collections.abc import Callable, Mapping, MutableMapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from pcdet.errors import ConfigError
from pcdet.io.checkpoints import read_checkpoint
from pcdet.models.component import Layout
from pcdet.models.detector import Detector
from pcdet.models.weights import apply_weights, load_optimizer_state
from pcdet.ops import VoxelGrid

_KEPT_AS_THEY_ARE = ("frame_id", "metadata", "calib", "image_paths", "ori_shape", "img_process_infos")


class Network(Detector):
    def __init__(self, model_cfg: Mapping[str, Any], num_class: int, dataset: Any) -> None:
        super().__init__(model_cfg, getattr(dataset, "layout", None) or _layout_of(dataset))
        if num_class != len(self.layout.class_names):
            raise ConfigError(f"num_class is {num_class}, but the data set has {len(self.layout.class_names)} classes")
        self.model_cfg, self.num_class, self.class_names = model_cfg, num_class, list(self.layout.class_names)
        self.dataset = dataset

    def cuda(self, device: Any = None) -> "Network":
        """Scripts call this whether or not there is a GPU."""
        if torch.cuda.is_available():
            return super().cuda(device)
        warnings.warn("torch sees no GPU, so the model stays on the CPU", stacklevel=2)
        return self

    def update_global_step(self) -> None:
        self.global_step += 1

    def load_params_from_file(
        self, filename: str | Path, logger: Any = None, to_cpu: bool = False, pre_trained_path: str | None = None
    ) -> None:
        """Whatever fits is loaded. What is left is a warning, since a random layer gives wrong boxes."""
        for path, loaded in ((Path(own), read_checkpoint(Path(own))) for own in (filename, pre_trained_path) if own):
            summary, left = apply_weights(self, loaded["model_state"], path, partial=True)
            if left and not pre_trained_path:
                warnings.warn(summary, stacklevel=2)
            if logger:
                logger.info(summary)

    def load_params_with_optimizer(
        self, filename: str | Path, to_cpu: bool = False, optimizer: Any = None, logger: Any = None
    ) -> tuple[int, int]:
        """Returns the steps and the epochs that are done."""
        path = Path(filename)
        checkpoint = read_checkpoint(path)
        apply_weights(self, checkpoint["model_state"], path)
        if optimizer is not None:
            load_optimizer_state(self, getattr(optimizer, "opt", optimizer), checkpoint, path)
        return checkpoint.get("it", 0), checkpoint.get("epoch", -1)


DETECTORS: dict[str, Any] = dict.fromkeys(
    (
        "SECONDNet",
        "PointPillar",
        "CenterPoint",
        "PillarNet",
        "VoxelNeXt",
        "TransFusion",
        "SECONDNetIoU",
        "VoxelRCNN",
        "PVRCNN",
    ),
    Network,
)


def build_network(model_cfg: Mapping[str, Any], num_class: int, dataset: Any) -> Network:
    return DETECTORS.get(model_cfg.get("NAME", ""), Network)(model_cfg=model_cfg, num_class=num_class, dataset=dataset)


def _layout_of(dataset: Any) -> Layout:
    """Some scripts pass a stand-in with a few attributes, and voxelise by themselves."""
    bounds, size = (tuple(round(float(v), 6) for v in own) for own in (dataset.point_cloud_range, dataset.voxel_size))
    channels = dataset.point_feature_encoder.num_point_features
    return Layout(tuple(dataset.class_names), VoxelGrid(bounds, size), channels, voxel_caps=(10, 1 << 20))


def load_data_to_gpu(batch_dict: MutableMapping[str, Any]) -> None:
    """In place: arrays become tensors, on the GPU if there is one. Floats become float32, and integers stay so."""
    _load_data(batch_dict, torch.device("cuda" if torch.cuda.is_available() else "cpu"))


def _load_data(batch: MutableMapping[str, Any], device: torch.device) -> None:
    for key, value in batch.items():
        if isinstance(value, np.ndarray) and value.dtype.kind in "fiub" and key not in _KEPT_AS_THEY_ARE:
            value = torch.from_numpy(np.ascontiguousarray(value, np.float32 if value.dtype.kind == "f" else None))
        if isinstance(value, Tensor):
            batch[key] = value.to(device)


class ModelReturn(NamedTuple):
    loss: Tensor
    tb_dict: dict[str, float]
    disp_dict: dict[str, Any]


def model_fn_decorator() -> Callable[[nn.Module, MutableMapping[str, Any]], ModelReturn]:
    def model_func(model: Any, batch_dict: MutableMapping[str, Any]) -> ModelReturn:
        _load_data(batch_dict, next(model.parameters()).device)
        result, terms, shown = model(batch_dict)
        getattr(model, "module", model).update_global_step()
        return ModelReturn(result["loss"].mean(), {name: float(value) for name, value in terms.items()}, shown)

    return model_func
