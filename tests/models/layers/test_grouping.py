import copy

import pytest
import torch

from pcdet.models.layers.grouping import BallQuerySettings, SetAbstraction
from pcdet.ops import ball_query


@pytest.mark.parametrize("c_in", [1, 40])
def test_set_abstraction_is_its_network_on_the_gathered_neighbours(c_in):
    torch.manual_seed(0)
    layer = SetAbstraction(BallQuerySettings(MLPS=[[8, 6]], POOL_RADIUS=[0.3], NSAMPLE=[4]), c_in).double()
    plain = torch.nn.Sequential(*copy.deepcopy(layer.mlps[0]))
    points = torch.rand(50, 3, dtype=torch.float64)
    features = torch.randn(50, c_in, dtype=torch.float64, requires_grad=True)
    starts = torch.tensor([0, 50])
    centres = 1.5 * torch.rand(1, 30, 3, dtype=torch.float64)

    rows = ball_query(points, starts, centres, 0.3, 4)[0].long()
    assert (rows < 0).any()
    grouped = torch.cat([points[rows] - centres[0, :, None], features[rows]], dim=2) * (rows >= 0)[..., None]
    expected = plain(grouped.permute(2, 0, 1)[None]).max(3).values[0].T
    pooled = layer(points, features, starts, centres)

    torch.testing.assert_close(pooled, expected)
    torch.testing.assert_close(
        torch.autograd.grad(pooled.square().sum(), [features, *layer.parameters()]),
        torch.autograd.grad(expected.square().sum(), [features, *plain.parameters()]),
    )
