"""A backbone's layers from spconv itself, with the same weights."""

import copy

import spconv.pytorch as spconv
from torch import nn

from pcdet import sparse
from pcdet.models import Batch
from pcdet.models.backbones_3d.voxel_backbone import VoxelBackBone8x, sparse_shape


def spconv_stages(backbone: VoxelBackBone8x) -> nn.Module:
    """A level's submanifold layers share their table, as in OpenPCDet."""
    parameter = next(backbone.parameters())
    if not parameter.is_cuda:
        spconv.ops.get_current_stream = lambda: 0  # its CPU backward asks for a CUDA stream
    stages = (_translated(stage, name.replace("_input", "1")) for name, stage in backbone.named_children())
    return spconv.SparseSequential(*stages).to(parameter.device)


class SpconvBackbone(nn.Module):
    def __init__(self, backbone: VoxelBackBone8x) -> None:
        super().__init__()
        self.stages, self.shape = spconv_stages(backbone), sparse_shape(backbone.layout)

    def forward(self, batch: Batch) -> Batch:
        x = spconv.SparseConvTensor(batch["voxel_features"], batch["voxel_coords"], self.shape, batch["batch_size"])
        return {**batch, "encoded_spconv_tensor": self.stages(x), "encoded_spconv_tensor_stride": 8}


def _translated(module: nn.Module, level: str) -> nn.Module:
    if isinstance(module, sparse.SparseSequential):
        return spconv.SparseSequential(*(_translated(child, level) for child in module))
    if not isinstance(module, sparse.SparseConvolution):
        return copy.deepcopy(module)
    geometry = module.in_channels, module.out_channels, module.kernel_size, module.stride, module.padding
    key = level if module.subm else f"into {level}"
    layer = getattr(spconv, type(module).__name__)(*geometry, bias=False, indice_key=key)
    layer.load_state_dict(module.state_dict())
    return layer
