import pytest
import torch
from hypothesis import assume, given
from hypothesis import strategies as st
from torch import nn
from torch.nn import functional

from harness import dense
from pcdet import sparse

pytestmark = pytest.mark.usefixtures("backend")


@st.composite
def cases(draw):
    """A tensor, and a geometry that fits it."""
    torch.manual_seed(draw(st.integers(0, 2**31)))
    axes = draw(st.sampled_from([2, 3]))

    def per_axis(low, high):
        return draw(st.lists(st.integers(low, high), min_size=axes, max_size=axes))

    geometry = {
        "kernel_size": per_axis(1, 4),
        "stride": per_axis(1, 3),
        "padding": per_axis(0, 2),
        "dilation": per_axis(1, 2),
    }
    shape = [
        d * (k - 1) + extra
        for k, d, extra in zip(geometry["kernel_size"], geometry["dilation"], per_axis(1, 6), strict=True)
    ]
    channels = draw(st.sampled_from([1, 3, 5, 16, 33]))
    rows = draw(st.sampled_from([40, 300, 2, 1, 0]))
    dtype = draw(st.sampled_from([torch.float32, torch.float64]))
    return dense.random_tensor(shape, channels, rows, dtype=dtype), geometry, draw(st.sampled_from([2, 7, 16, 70]))


def build(kind, x, out_channels, **options):
    layer = getattr(sparse, f"{kind}{len(x.spatial_shape)}d")
    return layer(x.features.shape[1], out_channels, **options).to(x.features.dtype)


@given(cases(), st.booleans())
def test_submanifold_equals_dense(case, bias):
    x, geometry, channels = case
    layer = build("SubMConv", x, channels, bias=bias, **geometry)
    y = layer(x)
    assert torch.equal(y.indices, x.indices)
    dense.check_layer(layer, x, y, lambda volume, w: dense.convolve(layer, volume, dense.dense_weight(layer, w)))


@given(cases(), st.booleans())
def test_strided_equals_dense(case, bias):
    x, geometry, channels = case
    layer = build("SparseConv", x, channels, bias=bias, **geometry)
    y = layer(x)
    reached = dense.convolve(
        layer, dense.scatter(torch.ones(len(x.indices), 1), x), torch.ones(1, 1, *layer.kernel_size)
    )
    assert y.spatial_shape == list(reached.shape[2:])
    keeps_order = max(*layer.kernel_size, *layer.stride) == 1 and not any(layer.padding)
    assert y.indices.tolist() == (x.indices if keeps_order else reached[:, 0].nonzero()).tolist()
    dense.check_layer(layer, x, y, lambda volume, w: dense.convolve(layer, volume, dense.dense_weight(layer, w)))


@given(cases())
def test_inverse_equals_the_transposed_convolution(case):
    start, geometry, channels = case
    assume(max(geometry["kernel_size"]) > 1)
    down = build("SparseConv", start, 3, indice_key="down", **geometry)
    middle = down(start)
    x = middle.replace_feature(middle.features.detach().clone().requires_grad_())
    layer = build("SparseInverseConv", x, channels, kernel_size=down.kernel_size, indice_key="down")
    y = layer(x)
    assert torch.equal(y.indices, start.indices)
    dense.check_layer(layer, x, y, lambda volume, w: dense.transposed(down, volume, w, start.spatial_shape))


@given(cases())
def test_max_pool_equals_dense(case):
    x, geometry, _ = case
    axes = len(x.spatial_shape)
    y = getattr(sparse, f"SparseMaxPool{axes}d")(**geometry)(x)
    features = x.features.detach().double().requires_grad_()
    padding = [side for size in reversed(geometry["padding"]) for side in (size, size)]
    lifted = functional.pad(dense.scatter(features + 100, x), padding)  # inactive sites then never win
    pooled = getattr(functional, f"max_pool{axes}d")(lifted, **geometry | {"padding": 0})
    assert y.indices.tolist() == pooled[:, 0].nonzero().tolist()
    expected = dense.gather(pooled, y) - 100
    dense.assert_close(y.features, expected)
    dense.assert_close(
        *torch.autograd.grad(y.features.sum(), x._features), *torch.autograd.grad(expected.sum(), features)
    )


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_autocast(dtype):
    x = dense.random_tensor([6, 6, 6], 16, 200)
    layer = sparse.SubMConv3d(16, 16, 3)
    with torch.autocast("cpu", dtype):
        y = layer(x)
    y.features.float().sum().backward()
    assert (y.features.dtype, layer.weight.grad.dtype) == (dtype, torch.float32)
    dense.assert_close(y.features, layer(x).features, tolerance=2 * torch.finfo(dtype).eps)


def network():
    return sparse.SparseSequential(
        sparse.SubMConv3d(3, 4, 3),
        nn.BatchNorm1d(4),
        nn.ReLU(inplace=True),
        sparse.SparseConv3d(4, 4, 2, stride=2, indice_key="down"),
        nn.BatchNorm1d(4),
        sparse.SparseInverseConv3d(4, 2, 2, indice_key="down"),
        sparse.SparseMaxPool3d(2),
    )


@pytest.mark.parametrize("rows", [0, 1])
def test_no_rows_and_one_row_train_without_touching_the_statistics(rows):
    model = network()
    y = model(dense.random_tensor([4, 4, 4], 3, rows))
    y.dense().sum().backward()
    assert y.features.shape == (rows, 2)
    assert all(parameter.grad.isfinite().all() for parameter in model.parameters())
    assert any(parameter.grad.any() for parameter in model.parameters()) == bool(rows)
    assert model[1].running_mean.tolist() == [0] * 4
    assert model[1].running_var.tolist() == [1] * 4


def test_every_point_can_vanish_in_a_layer():
    x = sparse.SparseConvTensor(torch.ones(1, 1), torch.tensor([[0, 3, 0, 0]]), [4, 1, 1], 1)
    y = sparse.SparseConv3d(1, 2, (3, 1, 1), (2, 1, 1))(x)
    assert y.dense().tolist() == [[[[[0]]], [[[0]]]]]


def test_an_inverse_layer_refuses_another_active_set():
    model = network()
    x = model[:5](dense.random_tensor([8, 8, 8], 3, 30))
    pruned = sparse.SparseConvTensor(x.features[1:], x.indices[1:], x.spatial_shape, 2, indice_dict=x.indice_dict)
    with pytest.raises(sparse.SparseTensorError, match=rf"other active sites \({len(x.indices) - 1}\)"):
        model[5](pruned)
    with pytest.raises(sparse.SparseTensorError, match="no strided or pooling layer to undo"):
        model[5](dense.random_tensor([4, 4, 4], 4, 5))


def test_a_shared_key_cannot_give_a_stale_table():
    first, second = (sparse.SubMConv3d(2, 2, size, indice_key="same") for size in (3, 5))
    x = dense.random_tensor([6, 6, 6], 2, 100)
    middle = first(x)
    fresh = sparse.SparseConvTensor(middle.features, middle.indices, [6, 6, 6], 2)
    assert torch.equal(second(middle).features, second(fresh).features)
