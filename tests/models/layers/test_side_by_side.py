import pytest
import torch
from torch import nn

from pcdet.models.layers.side_by_side import side_by_side


@pytest.mark.parametrize("options", [{"kernel_size": 1}, {"kernel_size": 3}, {"kernel_size": 1, "bias": False}])
def test_layers_side_by_side(options):
    layers = [nn.Conv2d(4, 3, 1), nn.Conv2d(4, 5, **options)]
    x = torch.randn(2, 4, 6, 7)
    torch.testing.assert_close(list(side_by_side(layers, x)), [layer(x) for layer in layers])
