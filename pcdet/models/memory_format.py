"""Puts a model on its device, with its dense maps laid out as that device likes them."""

from typing import TypeVar

import torch
from torch import nn

from pcdet.models.inputs import is_built_in
from pcdet.models.map_to_bev.height_compression import HeightCompression
from pcdet.models.map_to_bev.pillar_scatter import PointPillarScatter

Model = TypeVar("Model", bound=nn.Module)


def place_model(model: Model, device: torch.device) -> Model:
    """`model.to(device)`. On a GPU, its bird's-eye maps and their convolutions' weights also get their channels last.

    Tensor cores read maps in that order, so cuDNN would otherwise transpose them around every convolution. No shape and
    no value changes. But `view` refuses such a map, so a model with a user's layers stays as it is.
    """
    model.to(device)
    if device.type in ("cpu", "mps") or not all(map(is_built_in, model.modules())):
        return model
    for module in model.modules():
        if isinstance(module, nn.Conv2d | nn.ConvTranspose2d):
            module.weight.data = module.weight.data.contiguous(memory_format=torch.channels_last)
        elif isinstance(module, HeightCompression | PointPillarScatter):
            module.channels_last = True
    return model
