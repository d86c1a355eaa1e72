"""What a fork's encoder or backbone needs: its files load, and it may give any of OpenPCDet's keys."""

import sys
from functools import partial

import pytest
import torch
from torch import nn

from harness.runs import ROOT, tiny_batch, tiny_experiment
from pcdet import sparse
from pcdet.config import load_plugin
from pcdet.config.registry import _NEWER_NAMES
from pcdet.errors import ConfigError
from pcdet.models import register
from pcdet.models.backbones_2d.base_bev_backbone import BasicBlock
from pcdet.models.backbones_3d import spconv_backbone, spconv_backbone_2d
from pcdet.models.slots import REGISTRIES
from pcdet.utils.spconv_utils import find_all_spconv_keys

DYNAMIC = "{NAME: DynamicVoxelVFE, NUM_FILTERS: [4]}"


@pytest.fixture
def imports(monkeypatch):
    """Whatever the test imports or registers is forgotten afterwards."""
    monkeypatch.setattr(sys, "path", sys.path.copy())
    monkeypatch.setattr(REGISTRIES["BACKBONE_3D"], "classes", dict(REGISTRIES["BACKBONE_3D"].classes))
    yield
    for name in [name for name in sys.modules if name.startswith(("their_fork", "neighbour"))]:
        del sys.modules[name]


@pytest.mark.parametrize(
    ("files", "given", "module"),
    [
        ({"__init__.py": "from .neighbour import VALUE"}, "", "their_fork"),
        ({"__init__.py": "from their_fork.neighbour import VALUE"}, "__init__.py", "their_fork"),
        ({"entry.py": "from .neighbour import VALUE"}, "entry.py", "their_fork.entry"),
        ({"deep/entry.py": "from ..neighbour import VALUE"}, "deep/entry.py", "their_fork.deep.entry"),
        (
            {"their_fork_net.py": "from neighbour import VALUE", "__init__.py": "1 / 0"},
            "their_fork_net.py",
            "their_fork_net",
        ),
    ],
)
def test_a_plugin_may_be_a_package_or_import_its_neighbours(imports, tmp_path, files, given, module):
    for name, text in (files | {"neighbour.py": "VALUE = 7"}).items():
        path = tmp_path / "their_fork" / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text)
    load_plugin(tmp_path / "their_fork" / given)
    assert sys.modules[module].VALUE == 7


@pytest.mark.parametrize(
    ("file", "given", "message"),
    [
        ("pcdet/models/net.py", "pcdet/models/net.py", "porting-a-fork"),
        ("json/__init__.py", "json", "rename the folder"),
        ("their_fork/net.py", "their_fork", "a folder with an __init__.py"),
    ],
)
def test_a_plugin_that_cannot_be_imported(imports, tmp_path, file, given, message):
    (tmp_path / file).parent.mkdir(parents=True)
    (tmp_path / file).write_text("from ..utils import x" if "pcdet" in file else "")
    with pytest.raises(ConfigError, match=message):
        load_plugin(tmp_path / given)


@pytest.mark.parametrize("line", ["from .spconv_backbone import post_act_block", "from ...utils import common_utils"])
def test_an_import_that_still_points_into_the_fork_is_explained(imports, tmp_path, line):
    (tmp_path / "their_fork").mkdir()
    (tmp_path / "their_fork" / "__init__.py").write_text("from . import net")
    (tmp_path / "their_fork" / "net.py").write_text(line)
    with pytest.raises(ConfigError, match="make its import absolute"):
        load_plugin(tmp_path / "their_fork")


class Flattening(nn.Module):
    """Merges the voxels of each column, and gives them under the keys that its config lists."""

    def __init__(self, model_cfg, input_channels, grid_size, class_names, **kwargs):
        super().__init__()
        self.keys = model_cfg.KEYS
        self.shape = grid_size[::-1]
        self.linear = nn.Linear(input_channels, 6)
        self.down = sparse.SparseConv3d(6, 6, (self.shape[0], 2, 2), (self.shape[0], 2, 2))

    def forward(self, batch):
        features = self.linear(batch["voxel_features"])
        x = self.down(sparse.SparseConvTensor(features, batch["voxel_coords"], self.shape, batch["batch_size"]))
        bev = x.dense()[:, :, 0]
        values = {"pillar_features": x.features, "voxel_features": x.features, "voxel_coords": x.indices}
        values |= {"encoded_spconv_tensor": x, "encoded_spconv_tensor_stride": 2, "spatial_features": bev}
        values["spatial_features_2d"] = bev[:, :5]
        return batch | {key: values[key] for key in self.keys}


@pytest.mark.parametrize(
    ("keys", "to_bev", "has_2d_backbone"),
    [
        ("pillar_features, voxel_coords", "{NAME: PointPillarScatter}", True),
        ("pillar_features, voxel_coords", "{NAME: PointPillarScatter3d, INPUT_SHAPE: [32, 32, 1]}", True),
        ("spatial_features", "null", True),
        ("spatial_features_2d", "null", False),
        ("spatial_features_2d, spatial_features", "null", True),
        ("spatial_features_2d, encoded_spconv_tensor, encoded_spconv_tensor_stride", "{NAME: HeightCompression}", True),
    ],
)
@pytest.mark.parametrize("encoder", [DYNAMIC, "{NAME: DynPillarVFE, NUM_FILTERS: [4]}"])
def test_a_backbone_may_give_any_of_openpcdets_keys(imports, scenes, encoder, keys, to_bev, has_2d_backbone):
    register("BACKBONE_3D")(Flattening)
    changes = {"VFE": encoder, "BACKBONE_3D": f"{{NAME: Flattening, KEYS: [{keys}]}}", "MAP_TO_BEV": to_bev}
    if not has_2d_backbone:
        changes["BACKBONE_2D"] = "null"
    else:
        changes["BACKBONE_2D__UPSAMPLE_STRIDES"] = "[1, 2]"
    model = tiny_experiment(scenes, **{f"MODEL__{key}": value for key, value in changes.items()}).build_model()
    assert model.dense_head.layout.stride == 2
    model(tiny_batch(scenes, 2))[0]["loss"].backward()
    assert model.backbone_3d.linear.weight.grad.any()
    assert model.vfe.pfn_layers[0].linear.weight.grad.any()


def test_a_backbones_loss_is_not_dropped_silently(imports, scenes, caplog):
    register("BACKBONE_3D", "Lossy")(type("Lossy", (Flattening,), {"get_loss": lambda self: 0}))
    backbone = "{NAME: Lossy, KEYS: [spatial_features]}"
    tiny_experiment(scenes, MODEL__BACKBONE_3D=backbone, MODEL__MAP_TO_BEV="null").build_model()
    assert "get_loss, which is never called" in caplog.text


def test_a_plugin_keeps_a_name_that_pcdet_took_later(imports):
    register("BACKBONE_3D", "DSVT")(Flattening)
    assert REGISTRIES["BACKBONE_3D"].classes["DSVT"] is Flattening

    released = (ROOT / "tests/release/2ac76e4/surface.json").read_text()
    for slot, registry in REGISTRIES.items():
        built_in = [name for name, kind in registry.classes.items() if kind.__module__.startswith("pcdet.")]
        assert not [name for name in built_in if name not in _NEWER_NAMES and name not in released], slot


@pytest.mark.parametrize(("blocks", "axes"), [(spconv_backbone, 3), (spconv_backbone_2d, 2)])
def test_the_sparse_blocks_equal_dense_layers_on_a_full_grid(blocks, axes):
    norm = partial(nn.BatchNorm1d, eps=0.5)
    shortcut = blocks.post_act_block(2, 3, 3, "down", stride=1, padding=1, conv_type="spconv", norm_fn=norm)
    block = blocks.SparseBasicBlock(2, 3, norm_fn=norm, downsample=shortcut, indice_key="res").eval()
    assert find_all_spconv_keys(block, "b") == {"b.conv1.weight", "b.conv2.weight", "b.downsample.0.weight"}

    def dense(layer, x):
        convolve = torch.conv3d if axes == 3 else torch.conv2d
        return convolve(x, layer.weight.movedim(-1, 1), layer.bias, padding=1) / 1.5**0.5

    x = torch.rand(1, 2, *[4] * axes) + 1
    expected = (dense(block.conv2, dense(block.conv1, x).relu()) + dense(shortcut[0], x).relu()).relu()
    torch.testing.assert_close(block(sparse.SparseConvTensor.from_dense(x.movedim(1, -1))).dense(), expected)


def test_the_dense_block():
    assert [key for key in BasicBlock(2, 2).state_dict() if "downsample" in key] == []
    block = BasicBlock(2, 4, stride=2, downsample=True)
    assert block(torch.rand(1, 2, 6, 8)).shape == (1, 4, 3, 4)
    assert block.state_dict()["downsample_layer.0.weight"].shape == (4, 2, 1, 1)
