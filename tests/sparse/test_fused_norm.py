import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

from harness.dense import check_norm_blocks, used_norm
from pcdet import sparse
from pcdet.sparse.fused_norm import can_fuse


def on_features(network):
    def run(features):
        indices = nn.functional.pad(torch.arange(len(features))[:, None], (2, 0))
        return network(sparse.SparseConvTensor(features, indices, [1, len(features)], 1)).features

    return run


@given(st.sampled_from([5, 1024, 2500]), st.sampled_from([1, 5, 16, 70]), st.booleans(), st.sampled_from([0, 10]))
def test_batch_norm_and_relu_as_one(rows, channels, training, offset):
    torch.manual_seed(rows + channels)
    network = sparse.SparseSequential(used_norm(nn.BatchNorm1d, channels), nn.ReLU()).train(training)
    assert can_fuse(*network)
    check_norm_blocks(network, on_features(network), torch.randn(channels, rows).T + offset)


@pytest.mark.parametrize("options", [{"affine": False}, {"momentum": None}, {"track_running_stats": False}])
def test_unusual_options_hold(options):
    network = sparse.SparseSequential(nn.BatchNorm1d(3, **options), nn.ReLU())
    check_norm_blocks(network, on_features(network), torch.randn(50, 3))


@pytest.mark.parametrize("layer", [0, 1])
def test_a_hook_is_called(layer):
    network = sparse.SparseSequential(nn.BatchNorm1d(3), nn.ReLU())
    seen = []
    network[layer].register_forward_hook(lambda _, __, output: seen.append(bool((output < 0).any())))
    on_features(network)(torch.randn(50, 3))
    assert seen == [layer == 0]


def test_other_channels_are_refused():
    with pytest.raises(RuntimeError, match="running_mean should contain 4 elements"):
        on_features(sparse.SparseSequential(nn.BatchNorm1d(3), nn.ReLU()))(torch.randn(9, 4))


def test_the_bits_do_not_depend_on_the_threads():
    x = torch.randn(9000, 8, requires_grad=True)
    results = []
    for threads in (2, 1):
        torch.set_num_threads(threads)
        network = sparse.SparseSequential(nn.BatchNorm1d(8), nn.ReLU())
        output = on_features(network)(x)
        results.append([output, *torch.autograd.grad(output, [x, *network.parameters()], x.detach())])
    assert all(map(torch.equal, *results))
