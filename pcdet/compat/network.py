"""The detector under OpenPCDet's names, for its scripts."""

import logging
import warnings
from collections.abc import Callable, Iterable, Mapping, MutableMapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from pcdet.console import log
from pcdet.errors import ConfigError
from pcdet.io.checkpoints import read_checkpoint
from pcdet.models.detector import Detector
from pcdet.models.image_backbones.base import ImageBackbone
from pcdet.models.layout import Layout
from pcdet.models.weights import apply_weights, load_optimizer_state
from pcdet.ops import VoxelGrid

# Keys of a batch whose arrays OpenPCDet's scripts expect to stay arrays.
_KEPT_AS_THEY_ARE = ("frame_id", "metadata", "calib", "image_paths", "ori_shape", "img_process_infos")
# For a data set that does not say how it voxelises. Only the voxels that the model makes itself depend on them.
_ASSUMED_VOXEL_CAPS = (10, 1 << 20)


class Network(Detector):
    """A `Detector` with the constructor, attributes and methods that OpenPCDet's scripts use.

    Args:
        model_cfg: A config's MODEL block.
        num_class: The number of classes, which must be the data set's.
        dataset: A `DatasetTemplate`, or any object with its `class_names`, `point_cloud_range`, `voxel_size` and
            `point_feature_encoder.num_point_features`.

    Raises:
        ConfigError: If the config does not describe a model, or `num_class` is wrong.
    """

    def __init__(self, model_cfg: Mapping[str, Any], num_class: int, dataset: Any) -> None:
        super().__init__(model_cfg, _layout_of(dataset))
        class_names = list(self.layout.class_names)
        if num_class != len(class_names):
            raise ConfigError(f"num_class is {num_class}, but the data set has {len(class_names)} classes")
        self.model_cfg = model_cfg
        self.num_class = num_class
        self.class_names = class_names
        self.dataset = dataset

    def cuda(self, device: Any = None) -> "Network":
        """Move the model to a GPU. Scripts call this whether or not there is one, so without one it only warns.

        Args:
            device: The GPU, by default the current one.

        Returns:
            The model.
        """
        if torch.cuda.is_available():
            return super().cuda(device)
        warnings.warn("torch sees no GPU, so the model stays on the CPU", stacklevel=2)
        return self

    def update_global_step(self) -> None:
        """Count one more training step."""
        self.global_step += 1

    def load_params_from_file(
        self,
        filename: str | Path,
        logger: logging.Logger | None = None,
        to_cpu: bool = False,
        pre_trained_path: str | None = None,
    ) -> None:
        """Load whatever weights fit. Those that are left draw a warning, since a random layer gives wrong boxes.

        Args:
            filename: A checkpoint of pcdet or OpenPCDet.
            logger: Where to say how many tensors were loaded.
            to_cpu: Ignored. A checkpoint is always read on the CPU.
            pre_trained_path: A second checkpoint, which is loaded over the first. Then neither has to be complete.

        Raises:
            CheckpointError: If a file cannot be read, or none of its weights fit.
        """
        for name in (filename, pre_trained_path):
            if not name:
                continue
            path = Path(name)
            summary, left_some = apply_weights(self, read_checkpoint(path)["model_state"], path, partial=True)
            if left_some and not pre_trained_path:
                warnings.warn(summary, stacklevel=2)
            if logger:
                logger.info(summary)

    def load_params_with_optimizer(
        self, filename: str | Path, to_cpu: bool = False, optimizer: Any = None, logger: logging.Logger | None = None
    ) -> tuple[int, int]:
        """Load all weights and the optimiser's state, to resume a run.

        Args:
            filename: A checkpoint of pcdet or OpenPCDet.
            to_cpu: Ignored. A checkpoint is always read on the CPU.
            optimizer: A torch optimiser, or OpenPCDet's wrapper around one.
            logger: Ignored.

        Returns:
            The steps and the epochs that are done.

        Raises:
            CheckpointError: If the file cannot be read, or does not fit the model or the optimiser.
        """
        path = Path(filename)
        checkpoint = read_checkpoint(path)
        apply_weights(self, checkpoint["model_state"], path)
        if optimizer is not None:
            unwrapped = getattr(optimizer, "opt", optimizer)
            load_optimizer_state(self, unwrapped, checkpoint, path)
        return checkpoint.get("it", 0), checkpoint.get("epoch", -1)


# OpenPCDet has a class for each of these. Scripts may add classes of their own.
_DETECTOR_NAMES = (
    "SECONDNet",
    "PointPillar",
    "CenterPoint",
    "PillarNet",
    "VoxelNeXt",
    "TransFusion",
    "SECONDNetIoU",
    "VoxelRCNN",
    "PVRCNN",
)
DETECTORS: dict[str, type[Network]] = dict.fromkeys(_DETECTOR_NAMES, Network)


def build_network(model_cfg: Mapping[str, Any], num_class: int, dataset: Any) -> Network:
    """Build a detector as OpenPCDet's scripts do.

    Args:
        model_cfg: A config's MODEL block. If its NAME is in `pcdet.models.detectors.__all__`, that class is built.
        num_class: The number of classes, which must be the data set's.
        dataset: The data set that the model is for, such as the one that `build_dataloader` returns.

    Returns:
        A `Detector` that also has `load_params_from_file`, `load_params_with_optimizer` and `update_global_step`.

    Raises:
        ConfigError: If the config does not describe a model, or `num_class` is wrong.
    """
    kind = DETECTORS.get(model_cfg.get("NAME", ""), Network)
    model = kind(model_cfg=model_cfg, num_class=num_class, dataset=dataset)
    backbone = getattr(model, "image_backbone", None)
    if isinstance(backbone, ImageBackbone) and backbone.settings.init_cfg and getattr(dataset, "training", False):
        log.warning("INIT_CFG is not read here. To train afresh, call model.image_backbone.load_pretrained() first.")
    return model


def _layout_of(dataset: Any) -> Layout:
    """Some scripts pass a stand-in with a few attributes and no layout, and voxelise by themselves."""
    layout = getattr(dataset, "layout", None)
    if layout:
        return layout
    grid = VoxelGrid(_as_written(dataset.point_cloud_range), _as_written(dataset.voxel_size))
    channels = dataset.point_feature_encoder.num_point_features
    return Layout(tuple(dataset.class_names), grid, channels, voxel_caps=_ASSUMED_VOXEL_CAPS)


def _as_written(values: Iterable[float]) -> tuple[float, ...]:
    """The decimals of a config again, from their float32."""
    return tuple(round(float(value), 6) for value in values)


def load_data_to_gpu(batch_dict: MutableMapping[str, Any]) -> None:
    """Turn a batch's arrays into tensors, on the GPU if there is one. Floats become float32, and integers stay so.

    Args:
        batch_dict: The batch, which is changed in place.
    """
    if torch.cuda.is_available():
        _load_data(batch_dict, torch.device("cuda"))
    else:
        _load_data(batch_dict, torch.device("cpu"))


def _load_data(batch: MutableMapping[str, Any], device: torch.device) -> None:
    for key, value in batch.items():
        if isinstance(value, np.ndarray) and key not in _KEPT_AS_THEY_ARE:
            if value.dtype.kind == "f":
                value = torch.from_numpy(np.ascontiguousarray(value, np.float32))
            elif value.dtype.kind in "iub":
                value = torch.from_numpy(np.ascontiguousarray(value))
        if isinstance(value, Tensor):
            batch[key] = value.to(device)


class ModelReturn(NamedTuple):
    """The result of a training step's forward pass, under OpenPCDet's names.

    Attributes:
        loss: The scalar to minimise.
        tb_dict: The loss terms, for the log.
        disp_dict: Values for a progress bar.
    """

    loss: Tensor
    tb_dict: dict[str, float]
    disp_dict: dict[str, Any]


def model_fn_decorator() -> Callable[[nn.Module, MutableMapping[str, Any]], ModelReturn]:
    """Make the function that OpenPCDet's training loop calls for each batch.

    Returns:
        A function of a model and a batch. It moves the batch to the model's device, runs the model, counts the step and
        returns `(loss, tb_dict, disp_dict)`. The model may be wrapped, as by `DistributedDataParallel`.
    """

    def model_func(model: Any, batch_dict: MutableMapping[str, Any]) -> ModelReturn:
        _load_data(batch_dict, next(model.parameters()).device)
        result, terms, displayed = model(batch_dict)
        unwrapped = getattr(model, "module", model)
        unwrapped.update_global_step()
        logged = {name: float(value) for name, value in terms.items()}
        return ModelReturn(result["loss"].mean(), logged, displayed)

    return model_func
