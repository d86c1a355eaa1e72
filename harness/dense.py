"""Sparse layers as dense float64 convolutions: the oracle of record."""

import copy
import math

import torch
from torch.nn import functional

from pcdet import sparse


def random_tensor(shape, channels, rows, batch_size=2, dtype=torch.float32, device="cpu"):
    """Distinct sites, in no order."""
    chosen = torch.randperm(batch_size * math.prod(shape))[:rows]
    indices = torch.stack(torch.unravel_index(chosen, (batch_size, *shape)), 1).int()
    features = torch.randn(len(indices), channels, dtype=dtype).to(device).requires_grad_()
    return sparse.SparseConvTensor(features, indices.to(device), shape, batch_size)


def scatter(features, x):
    """`[batch, C, *axes]`, with `features` at the sites of `x`."""
    volume = features.new_zeros(x.batch_size, *x.spatial_shape, features.shape[1])
    return volume.index_put(tuple(x.indices.long().T), features).movedim(-1, 1)


def gather(volume, x):
    return volume.movedim(1, -1)[tuple(x.indices.long().T)]


def dense_weight(layer, weight):
    if max(*layer.kernel_size, *layer.stride) == 1 and not layer.inverse:  # spconv's reshape
        return weight.reshape(layer.in_channels, -1).T.reshape(layer.out_channels, -1, *layer.kernel_size)
    return weight.movedim(-1, 1)


def convolve(layer, volume, weight):
    function = getattr(functional, f"conv{layer.ndim}d")
    if not layer.subm:
        return function(volume, weight, None, layer.stride, layer.padding, layer.dilation)
    padding = [k // 2 * d for k, d in zip(layer.kernel_size, layer.dilation, strict=True)]
    return function(volume, weight, None, 1, padding, layer.dilation)


def transposed(down, volume, weight, shape):
    """The inverse of the layer `down`, whose input had `shape`: the gradient of that convolution."""
    blank = volume.new_zeros(len(volume), len(weight), *shape, requires_grad=True)
    return torch.autograd.grad(convolve(down, blank, weight.movedim(-1, 0)), blank, volume, create_graph=True)[0]


def assert_close(got, expected, tolerance=1e-5):
    assert got.shape == expected.shape
    assert (got.double() - expected).norm() <= tolerance * expected.norm() + 1e-12


def check_layer(layer, x, y, oracle):
    """`oracle(volume, weight)` is the dense result. Compares it with `y = layer(x)`, and all gradients."""
    inputs = [x.features, *layer.parameters()]
    features, weight, *bias = copies = [tensor.detach().double().requires_grad_() for tensor in inputs]
    expected = gather(oracle(scatter(features, x), weight), y) + sum(bias)
    assert_close(y.features, expected)
    probe = torch.randn_like(y.features)
    gradients = torch.autograd.grad(y.features, [x._features, *inputs[1:]], probe)
    for pair in zip(gradients, torch.autograd.grad(expected, copies, probe.double()), strict=True):
        assert_close(*pair)


def used_norm(kind, channels):
    """With statistics and weights, negative ones too, as after some training."""
    norm = kind(channels, eps=1e-3)
    for values in (norm.weight, norm.bias, norm.running_mean):
        torch.nn.init.normal_(values)
    torch.nn.init.uniform_(norm.running_var, 0.5, 2)
    return norm


def check_norm_blocks(network, run, x, counted=True):
    """`run(x)` against the network's layers, called one by one in float64: output, statistics and gradients.

    The gradients count as one vector, since those of a layer before a BatchNorm are small differences.
    """
    exact, x = torch.nn.Sequential(*copy.deepcopy(network).double()), x.requires_grad_()
    output, expected = run(x), exact(x.double())
    assert_close(output, expected)
    for ours, theirs in zip(network.buffers(), exact.buffers(), strict=True):
        assert_close(ours.double(), theirs.double())
    direction, gradients = torch.randn_like(expected), []
    for result, layers in ((output, network), (expected, exact)):
        for_x, *rest = torch.autograd.grad(result, [x, *layers.parameters()], direction.to(result.dtype))
        gradients.append(torch.cat([own.double().flatten() for own in (for_x * counted, *rest)]))
    assert_close(*gradients)
