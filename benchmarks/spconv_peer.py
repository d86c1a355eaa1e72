"""A backbone's layers from spconv itself, with the same weights."""

import copy

import spconv.pytorch as spconv
from torch import nn

from pcdet import sparse
from pcdet.models import Batch
from pcdet.models.backbones_3d.voxel_backbone import VoxelBackBone8x, sparse_shape
from pcdet.models.layers.blocks import SparseResidual


class SpconvBackbone(nn.Module):
    """A level's submanifold layers share their table, as in OpenPCDet."""

    def __init__(self, backbone: VoxelBackBone8x) -> None:
        super().__init__()
        parameter, self.shape = next(backbone.parameters()), sparse_shape(backbone.layout)
        if not parameter.is_cuda:
            spconv.ops.get_current_stream = lambda: 0  # its CPU backward asks for a CUDA stream
        stages = (_translated(stage, name.replace("_input", "1")) for name, stage in backbone.named_children())
        self.stages = spconv.SparseSequential(*stages).to(parameter.device)

    def forward(self, batch: Batch) -> Batch:
        x = spconv.SparseConvTensor(batch["voxel_features"], batch["voxel_coords"], self.shape, batch["batch_size"])
        return {**batch, "encoded_spconv_tensor": self.stages(x), "encoded_spconv_tensor_stride": 8}


class _Residual(spconv.SparseModule):
    def __init__(self, ours: SparseResidual, level: str) -> None:
        super().__init__()
        layers = ours.conv1, ours.bn1, nn.ReLU(), ours.conv2, ours.bn2
        self.inner = spconv.SparseSequential(*(_translated(layer, level) for layer in layers))

    def forward(self, x: spconv.SparseConvTensor) -> spconv.SparseConvTensor:
        inner = self.inner(x)
        return inner.replace_feature((inner.features + x.features).relu())


def _translated(module: nn.Module, level: str) -> nn.Module:
    if isinstance(module, SparseResidual):
        return _Residual(module, level)
    if isinstance(module, sparse.SparseSequential):
        return spconv.SparseSequential(*(_translated(child, level) for child in module))
    if not isinstance(module, sparse.SparseConvolution):
        return copy.deepcopy(module)
    geometry = module.in_channels, module.out_channels, module.kernel_size, module.stride, module.padding
    key = level if module.subm else f"into {level}"
    layer = getattr(spconv, type(module).__name__)(*geometry, bias=module.bias is not None, indice_key=key)
    layer.load_state_dict(module.state_dict())
    return layer
