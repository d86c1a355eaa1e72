"""Transposed and pooling layers, the forms with one axis, and spconv's small modules, against dense float64."""

import subprocess
import sys

import pytest
import torch
from hypothesis import assume, given
from hypothesis import strategies as st
from torch.nn import functional

from harness import dense
from harness.runs import ROOT
from pcdet import ops, sparse


@st.composite
def windows(draw):
    axes = draw(st.integers(1, 3))
    bounds = {"kernel_size": (1, 3), "stride": (1, 3), "padding": (0, 1), "dilation": (1, 2)}
    torch.manual_seed(draw(st.integers(0, 99)))
    return axes, {name: [draw(st.integers(*limits)) for _ in range(axes)] for name, limits in bounds.items()}


def activity(x):
    return dense.scatter(torch.ones(len(x.indices), 1, dtype=torch.float64), x)


@given(windows(), st.sampled_from([0, 1, 9]))
def test_a_transposed_layer(axes_and_window, rows):
    axes, window = axes_and_window
    layer = getattr(sparse, f"SparseConvTranspose{axes}d")(3, 4, **window)
    assume(not layer._is_pointwise or any(layer.padding))  # that one keeps its rows' order
    x = dense.random_tensor([5] * axes, 3, rows)

    def spread(volume, weight):
        function = getattr(functional, f"conv_transpose{axes}d")
        return function(volume, weight, None, layer.stride, layer.padding, dilation=layer.dilation)

    y = layer(x)
    reached = spread(activity(x), torch.ones(1, 1, *layer.kernel_size, dtype=torch.float64))[:, 0]
    assert y.spatial_shape == list(reached.shape[1:])
    assert y.indices.tolist() == reached.nonzero().tolist()
    dense.check_layer(
        layer, x, y, lambda volume, weight: spread(volume, dense.dense_weight(layer, weight).transpose(0, 1))
    )


@given(windows(), st.sampled_from([0, 1, 9]))
def test_average_pooling_is_over_the_active_sites(axes_and_window, rows):
    axes, window = axes_and_window
    layer = getattr(sparse, f"SparseAvgPool{axes}d")(**window)
    x = dense.random_tensor([6] * axes, 1, rows, dtype=torch.float64)

    def window_sums(volume):
        ones = volume.new_ones(1, 1, *layer.kernel_size)
        return getattr(functional, f"conv{axes}d")(volume, ones, None, layer.stride, layer.padding, layer.dilation)

    y = layer(x).dense()
    expected = window_sums(dense.scatter(x._features, x)) / window_sums(activity(x)).clamp(min=1)
    torch.testing.assert_close(y, expected)
    direction = torch.randn_like(y)
    torch.testing.assert_close(*(torch.autograd.grad(result, x._features, direction) for result in (y, expected)))


def test_the_layers_with_one_axis():
    x = dense.random_tensor([30], 3, 25)
    down = sparse.SparseConv1d(3, 4, 3, stride=2, padding=1, indice_key="down")
    for layer in (sparse.SubMConv1d(3, 4, 5), down):
        y = layer(x)
        dense.check_layer(layer, x, y, lambda volume, weight, layer=layer: dense.convolve(layer, volume, weight.mT))
    y = y.replace_feature(y.features.detach().requires_grad_())
    up = sparse.SparseInverseConv1d(4, 3, 3, "down")
    dense.check_layer(up, y, up(y), lambda volume, weight: dense.transposed(down, volume, weight, [30]))
    positive = x.replace_feature(x.features.abs())
    assert torch.equal(sparse.SparseMaxPool1d(2)(positive).dense(), functional.max_pool1d(positive.dense(), 2))


@pytest.mark.parametrize(
    ("layer", "reduce"), [(sparse.SparseGlobalMaxPool(), torch.amax), (sparse.SparseGlobalAvgPool(), torch.mean)]
)
def test_global_pooling(layer, reduce):
    features = torch.tensor([[-1.0, 0], [-3, -2], [5, 6], [-2, -4]], requires_grad=True)
    x = sparse.SparseConvTensor(features, torch.tensor([[0, 1], [0, 0], [2, 0], [0, 2]]), [3], batch_size=3)
    expected = torch.stack([reduce(features[[0, 1, 3]], 0), torch.zeros(2), features[2]])
    torch.testing.assert_close(layer(x), expected)
    torch.testing.assert_close(*(torch.autograd.grad(result.sum(), features) for result in (layer(x), expected)))


def test_branches_are_joined_only_on_the_same_coordinates():
    x = dense.random_tensor([5, 5], 3, 12)
    conv = sparse.SubMConv2d(3, 3, 3, algo=sparse.ConvAlgo.Native)
    norm = sparse.SparseBatchNorm(3)
    branches = sparse.ConcatTable().add(sparse.Identity()).add(sparse.SparseSequential(conv, norm, sparse.SparseReLU()))
    branch = x.replace_feature(norm(conv(x).features).relu()).dense()
    for join, expected in (
        (sparse.AddTable(), x.dense() + branch),
        (sparse.JoinTable(), torch.cat([x.dense(), branch], 1)),
    ):
        torch.testing.assert_close(sparse.SparseSequential(branches, join, sparse.ToDense())(x), expected)
        with pytest.raises(sparse.SparseTensorError, match="same coordinates"):
            join([x, x.coalesce()])
    assert list(map(sparse.is_spconv_module, (conv, norm, torch.nn.ReLU()))) == [True, True, False]


def test_an_inverse_layer_can_follow_a_sum_that_adds_no_site():
    x = dense.random_tensor([6, 6], 2, 12)
    y = sparse.SparseConv2d(2, 2, 2, stride=2, indice_key="down")(x)
    part = y.select_by_index(torch.tensor([0, 2]))
    total = sparse.AddTableMisaligned()([part, y])
    torch.testing.assert_close(total.dense(), y.dense() + part.dense())
    assert torch.equal(sparse.SparseInverseConv2d(2, 2, 2, "down")(total).indices, x.indices)


def test_each_point_gets_its_voxels_result():
    points = torch.tensor(
        [[1.5, 0, 0], [0.5, 0, 0], [9, 0, 0], [1.25, 0, 0], [torch.nan, 0, 0], [2.5, 0, 0], [1, 0, 0]]
    )
    voxeliser = sparse.PointToVoxel([1, 1, 1], [0, 0, 0, 4, 1, 1], 3, max_num_voxels=2, max_num_points_per_voxel=2)
    voxels, cells, counts, voxel_ids = voxeliser.generate_voxel_with_id(points, empty_mean=True)
    assert voxels[..., 0].tolist() == [[1.5, 1.25], [0.5, 0.5]]
    assert (cells.tolist(), counts.tolist()) == ([[0, 0, 1], [0, 0, 0]], [2, 1])
    gathered = sparse.utils.gather_features_by_pc_voxel_id(torch.tensor([10, 20]), voxel_ids, invalid_value=-7)
    assert gathered.tolist() == [10, 20, -7, 10, -7, -7, 10]


NORM_RELU = sparse.SparseSequential(torch.nn.BatchNorm1d(3), torch.nn.ReLU())


@pytest.mark.parametrize(
    "layer", [sparse.SubMConv2d(3, 3, 3), NORM_RELU, sparse.SparseMaxPool2d(2), sparse.SparseAvgPool2d(2)]
)
def test_a_second_derivative_is_refused_however_it_is_asked_for(layer):
    x = dense.random_tensor([5, 5], 3, 12)
    parameters = list(layer.parameters())[:1]
    losses = [layer(x).features.square().sum()]
    if parameters:  # then the gradient has a derivative even if the arriving one is a constant
        losses.append(layer(x).features.sum())
    for loss in losses:
        [slope] = torch.autograd.grad(loss + x.features.square().sum(), x.features, create_graph=True)
        with pytest.raises(NotImplementedError, match="second derivative"):
            torch.autograd.grad(slope.square().sum(), parameters or x.features)


@pytest.mark.parametrize("row", [-2, 4, 2**32])
def test_rows_and_starts_out_of_bounds_are_refused(row):
    with pytest.raises(IndexError, match="from -1 to 3"):
        ops.group_rows(torch.ones(4, 2), torch.tensor([0, row]))
    with pytest.raises(IndexError, match="starts"):
        ops.farthest_points(torch.ones(3, 3), torch.tensor([0, row]), 2)
    with pytest.raises(IndexError, match="starts"):
        ops.ball_query(torch.ones(3, 3), torch.tensor([0, row]), torch.ones(1, 1, 3), 1.0, 2)


def test_code_that_imports_spconv_gets_ours():
    program = """
import importlib.util, sys
import pcdet.sparse
pcdet.sparse.install_as_spconv()
pcdet.sparse.install_as_spconv()
import spconv
spconv.constants.SPCONV_USE_DIRECT_TABLE = False
import spconv.pytorch as theirs
from spconv.core import ConvAlgo
from spconv.pytorch import functional, ops
from spconv.pytorch.conv import SparseConvolution
from spconv.pytorch.core import SparseConvTensor
from spconv.pytorch.modules import SparseModule, is_spconv_module
from spconv.pytorch.utils import PointToVoxel
assert theirs is pcdet.sparse and spconv.__version__.startswith("2.") and importlib.util.find_spec("spconv")
assert functional.sparse_add and ops.ConvAlgo is ConvAlgo and theirs.conv.SparseConvolution is SparseConvolution
del sys.modules["spconv.pytorch"]
pcdet.sparse.install_as_spconv()
"""
    result = subprocess.run([sys.executable, "-c", program], cwd=ROOT, capture_output=True, text=True)
    assert "spconv has been imported already" in result.stderr
    assert "line 18" in result.stderr
