import numpy as np
import pytest
import torch

from harness.runs import ROOT
from harness.shrunk import CAMERA, shrunk
from pcdet import sparse
from pcdet.config import load_config
from pcdet.datasets import Pipeline, Scene, collate
from pcdet.datasets.kitti.virtual_points import REAL
from pcdet.models.backbones_3d.virconv_backbone import IMAGE_SIZE, NoiseResistantBlock, discard, pixels
from pcdet.models.layers.grouping import voxel_centres
from pcdet.training import GuardedStep

CONFIG = ROOT / "cfgs" / "kitti_models" / "virconv_l.yaml"
MOVES = [
    "{NAME: random_world_flip, ALONG_AXIS_LIST: [x, y]}",
    "{NAME: random_world_rotation, WORLD_ROT_ANGLE: 3}",
    "{NAME: random_world_scaling, WORLD_SCALE_RANGE: [0.7, 1.3]}",
    "{NAME: random_world_translation, NOISE_TRANSLATE_STD: 0.3}",
]


@pytest.mark.parametrize("moves", [*MOVES, ", ".join(MOVES), ", ".join(MOVES[::-1])])
def test_voxels_land_on_the_pixels_of_their_unaugmented_points(moves):
    config = load_config(
        CONFIG,
        [
            ("DATA_CONFIG.DATA_AUGMENTOR.AUG_CONFIG_LIST", f"[{moves}]"),
            ("DATA_CONFIG.POINT_CLOUD_RANGE", "[-60, -60, -4, 60, 60, 4]"),
        ],
    )
    pipeline, rng = Pipeline(config.DATA_CONFIG, config.CLASS_NAMES, training=True), np.random.default_rng(0)
    xyz = rng.uniform([25, -10, -1], [40, 10, 1], (50, 3))
    expected = np.column_stack([600 - 300 * xyz[:, 1] / (xyz[:, 0] + 5), 200 - 300 * xyz[:, 2] / (xyz[:, 0] + 5)])
    points = np.column_stack([xyz, np.zeros((50, 2)), expected, np.full(50, REAL)])  # the pixel rides along as colour
    scene = Scene("a", points.astype(np.float32), np.zeros((0, 7), np.float32), np.zeros(0, str), None, CAMERA)
    batch, grid = collate([pipeline(scene, rng) for _ in range(6)], ["Car"]), pipeline.layout.grid
    x = sparse.SparseConvTensor(batch["voxels"][:, 0], batch["voxel_coords"], grid.cells[::-1], 6)
    got = pixels(voxel_centres(x, grid, 1), batch["image_from_lidar"][x.indices[:, 0].long()])
    assert len(got) == 300
    assert (got + 0.5 - x.features[:, 5:7]).abs().max() < 1.2  # half a pixel, and half a voxel's diagonal


def test_gradients_where_voxels_share_a_pixel():
    grid = shrunk(CONFIG)[0].layout.grid
    block, camera = NoiseResistantBlock(2, 4, grid, 1, 1).double(), torch.tensor(CAMERA / [[50], [50], [1]])[None]
    indices = torch.tensor([[0, z, y, x] for z in (40, 41) for y in (30, 31, 50) for x in (5, 6)], dtype=torch.int32)

    def run(features):
        return block(sparse.SparseConvTensor(features, indices, grid.cells[::-1], 1), camera).features

    features = torch.randn(12, 2, dtype=torch.float64, requires_grad=True)
    centres = voxel_centres(sparse.SparseConvTensor(features, indices, grid.cells[::-1], 1), grid, 1)
    assert 1 < len(pixels(centres, camera.expand(12, 3, 4)).unique(dim=0)) < 12
    assert torch.autograd.gradcheck(run, features)


def test_the_image_plane_at_its_real_size():
    """spconv fails in backward here: 166,197 rows on fewer pixels."""
    count, layer = 166_197, sparse.SubMConv2d(32, 32, 3, bias=False)
    indices = (torch.rand(count, 3) * torch.tensor([2, 350, 150])).int()
    features = torch.randn(count, 32, requires_grad=True)
    output = layer(sparse.SparseConvTensor(features, indices, IMAGE_SIZE, 2)).features
    output.square().sum().backward()
    assert output.shape == (count, 32)
    for linear in (features, layer.weight):  # Euler's identity for a form of degree two
        torch.testing.assert_close((linear * linear.grad).sum(), 2 * output.square().sum(), rtol=1e-4, atol=0)


def test_discard_keeps_rows_with_their_sites():
    indices = torch.tensor([[0, 0, 0, x] for x in range(50)], dtype=torch.int32)
    kept = discard(sparse.SparseConvTensor(indices.float(), indices, (1, 1, 50), 1), 0.1)
    assert len(kept.indices.unique(dim=0)) == 45
    assert torch.equal(kept.features, kept.indices.float())


@pytest.mark.parametrize("rate", [0.1, 0.999])
def test_a_step_with_no_virtual_points_or_no_voxel_left(rate):
    model, make_batch = shrunk(CONFIG)
    model.backbone_3d.settings = model.backbone_3d.settings.model_copy(update={"layer_discard_rate": rate})
    batch, incidents, rows = make_batch((1, 1), (200, 2)), [], []
    model.backbone_3d.blocks[-1].register_forward_hook(lambda _, __, x: rows.append(len(x.features)))
    step = GuardedStep(model, torch.optim.SGD(model.parameters()), on_incident=incidents.append)
    assert (step(batch).frames, incidents) == (2, [])
    assert (rows == [0]) == (rate == 0.999)
