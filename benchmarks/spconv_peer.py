"""A backbone's layers from spconv itself, with the same weights."""

import copy

import spconv.pytorch as spconv
from torch import nn

from pcdet import sparse
from pcdet.models import Batch
from pcdet.models.backbones_3d.voxel_backbone import VoxelBackBone8x, sparse_shape
from pcdet.models.layers.blocks import SparseResidual


class SpconvBackbone(nn.Module):
    """Stands in for one of pcdet's sparse backbones, as the peer that it is timed against.

    A level's submanifold layers share their table, as in OpenPCDet.

    Args:
        backbone: The one whose layers, weights and device are copied.
    """

    def __init__(self, backbone: VoxelBackBone8x) -> None:
        super().__init__()
        self.shape = sparse_shape(backbone.layout)
        device = next(backbone.parameters()).device
        if device.type != "cuda":
            spconv.ops.get_current_stream = lambda: 0  # its CPU backward asks for a CUDA stream
        stages = []
        for name, stage in backbone.named_children():
            level = name.replace("_input", "1")  # conv_input has the sites of conv1
            stages.append(_to_spconv(stage, level))
        self.stages = spconv.SparseSequential(*stages).to(device)

    def forward(self, batch: Batch) -> Batch:
        """Adds the last stage's output to a batch that has `voxel_features` `[N, C]` and `voxel_coords` `[N, 4]`."""
        x = spconv.SparseConvTensor(batch["voxel_features"], batch["voxel_coords"], self.shape, batch["batch_size"])
        return {**batch, "encoded_spconv_tensor": self.stages(x), "encoded_spconv_tensor_stride": 8}


class _Residual(spconv.SparseModule):
    """`SparseResidual` on spconv's layers."""

    def __init__(self, ours: SparseResidual, level: str) -> None:
        super().__init__()
        layers = [ours.conv1, ours.bn1, nn.ReLU(), ours.conv2, ours.bn2]
        self.inner = spconv.SparseSequential(*(_to_spconv(layer, level) for layer in layers))

    def forward(self, x: spconv.SparseConvTensor) -> spconv.SparseConvTensor:
        inner = self.inner(x)
        return inner.replace_feature((inner.features + x.features).relu())


def _to_spconv(module: nn.Module, level: str) -> nn.Module:
    """A copy of a module, with spconv's layers for the sparse ones. `level` names the sites that it works on."""
    if isinstance(module, SparseResidual):
        return _Residual(module, level)
    if isinstance(module, sparse.SparseSequential):
        return spconv.SparseSequential(*(_to_spconv(child, level) for child in module))
    if isinstance(module, sparse.SparseConvolution):
        return _spconv_convolution(module, level)
    return copy.deepcopy(module)


def _spconv_convolution(ours: sparse.SparseConvolution, level: str) -> nn.Module:
    if ours.subm:
        indice_key = level
    else:
        indice_key = f"into {level}"
    layer_class = getattr(spconv, type(ours).__name__)
    layer = layer_class(
        ours.in_channels,
        ours.out_channels,
        ours.kernel_size,
        ours.stride,
        ours.padding,
        bias=ours.bias is not None,
        indice_key=indice_key,
    )
    layer.load_state_dict(ours.state_dict())
    return layer
