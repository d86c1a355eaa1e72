"""Rows on one site stand for their mean, but a submanifold layer's centre tap reads the row itself."""

import pytest
import torch

from harness import dense
from pcdet import sparse

pytestmark = pytest.mark.usefixtures("backend")
SHAPE = [3, 4]


def tensor(features, indices):
    return sparse.SparseConvTensor(features, indices, SHAPE, 1)


@pytest.fixture
def rows():
    """Twenty rows on at most twelve sites."""
    indices = torch.stack([torch.randint(size, (20,)) for size in (1, *SHAPE)], 1)
    return torch.randn(20, 2, dtype=torch.float64, requires_grad=True), indices


def merged(features, indices):
    sites = indices.unique(dim=0)
    return tensor(torch.stack([features[(indices == site).all(1)].mean(0) for site in sites]), sites)


def test_a_submanifold_layer_gives_one_row_for_each_row(rows):
    features, indices = rows
    layer = sparse.SubMConv2d(2, 3, 3).double()
    means = merged(*rows)
    y = layer(tensor(*rows))
    assert y.indices.tolist() == indices.tolist()
    for row, (batch, *site) in enumerate(indices.tolist()):
        volume = dense.scatter(means.features, means)
        volume[batch, :, site[0], site[1]] = features[row]
        expected = dense.convolve(layer, volume, layer.weight.movedim(-1, 1))[batch, :, site[0], site[1]] + layer.bias
        dense.assert_close(y.features[row], expected, 1e-12)


@pytest.mark.parametrize("layer", [sparse.SparseConv2d(2, 3, 3, 2, 1), sparse.SparseMaxPool2d(2), torch.nn.Identity()])
def test_everything_else_sees_the_mean(rows, layer):
    dense.assert_close(layer.double()(tensor(*rows)).dense(), layer(merged(*rows)).dense(), 1e-12)


def test_gradients(rows):
    model = sparse.SparseSequential(
        sparse.SubMConv2d(2, 2, 3, bias=False),
        sparse.SparseConv2d(2, 2, 3, 2, 1, indice_key="down"),
        sparse.SparseInverseConv2d(2, 2, 3, indice_key="down"),
    ).double()

    def output(features, weight):
        return torch.func.functional_call(model, {"0.weight": weight}, tensor(features, rows[1])).features

    assert torch.autograd.gradcheck(output, (rows[0], model[0].weight))


def test_the_order_of_the_rows_does_not_matter(rows):
    layer = sparse.SubMConv2d(2, 3, 3).double()
    order = torch.randperm(20)
    shuffled = layer(tensor(rows[0][order], rows[1][order]))
    dense.assert_close(shuffled.features, layer(tensor(*rows)).features[order], 1e-12)
