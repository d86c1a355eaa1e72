import numpy as np
import pytest
import torch

from pcdet.config.settings import parse_settings
from pcdet.datasets import Scene, collate
from pcdet.errors import ConfigError
from pcdet.models import Layout
from pcdet.models.map_to_bev.pillar_scatter import PointPillarScatter
from pcdet.models.vfe.pillars import DynamicPillarVFESimple2D, DynPillarVFE, PillarVFE
from pcdet.ops import VoxelGrid, voxelize

LAYOUT = Layout(("A",), VoxelGrid((0, -1, -2, 3, 1, 2), (1, 1, 4)), channels=4, voxel_caps=(3, 10))


def build(kind, layout=LAYOUT, **keys):
    return kind(parse_settings(kind.Settings, keys, ""), layout).eval()


@pytest.mark.parametrize("kind", [PillarVFE, DynPillarVFE, DynamicPillarVFESimple2D])
def test_the_map_equals_a_plain_loop(kind):
    points = torch.rand(14, 4) * torch.tensor([4, 2, 2, 1]) - torch.tensor([0, 1, 1, 0])  # some beyond the range
    scene = Scene("a", points.numpy(), np.zeros((0, 7)), np.zeros(0, str), voxels=voxelize(points, LAYOUT.grid, 20, 9))
    encoder = build(kind, NUM_FILTERS=[6, 5], WITH_DISTANCE=True)
    got = build(PointPillarScatter, encoder.layout)(encoder(collate([scene], ["A"])))["spatial_features"][0]
    for y, x in np.ndindex(2, 3):
        own = points[(points[:, 0].floor() == x) & (points[:, 1].floor() == y - 1)]
        xyz, expected = own[:, :3], torch.zeros(5)
        if len(own):
            from_centre = xyz - torch.tensor([x + 0.5, y - 0.5, 0])
            parts = [from_centre, own] if kind is DynamicPillarVFESimple2D else [own, xyz - xyz.mean(0), from_centre]
            rows = torch.cat([*parts, xyz.norm(dim=1, keepdim=True)], 1)
            rows = torch.cat([rows, 0 * rows]) if kind is PillarVFE else rows  # empty slots count
            hidden = encoder.pfn_layers[0](rows)
            expected = encoder.pfn_layers[1](torch.cat([hidden, hidden.amax(0).expand_as(hidden)], 1)).amax(0)
        torch.testing.assert_close(got[:, y, x], expected)


def test_a_voxel_encoder_without_voxels_is_refused():
    with pytest.raises(ConfigError, match="needs voxels"):
        build(PillarVFE, LAYOUT.replace(voxel_caps=None), NUM_FILTERS=[4])
