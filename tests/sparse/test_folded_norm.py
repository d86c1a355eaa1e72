"""Inference on the `cuda` backend folds a BatchNorm into its convolution, and only where nobody can tell."""

import copy
from collections import Counter
from unittest import mock

import pytest
import torch
from torch import nn

from harness import dense
from pcdet import sparse
from pcdet.models.layers.blocks import SparseResidual
from pcdet.ops import use_backend

pytest.importorskip("triton")

from harness.kernel_checks import kernels_only
from pcdet.ops import Operator


def with_statistics(model):
    for norm in model.modules():
        if isinstance(norm, nn.BatchNorm1d):
            for values in (norm.running_mean, norm.weight, norm.bias):
                nn.init.normal_(values)
            nn.init.uniform_(norm.running_var, 0.01, 2)
    return model.eval()


def block():
    return with_statistics(sparse.SparseSequential(sparse.SubMConv2d(5, 6, 3), nn.BatchNorm1d(6, eps=0.1), nn.ReLU()))


def products_in_a_right_run(model, x, with_gradients=False):
    """Compares the result with that of the layers one by one in float64, and counts the operators that gave it."""
    with use_backend("torch"):
        expected = copy.deepcopy(model).double()(x.replace_feature(x.features.double()))
    with (
        kernels_only(),
        torch.set_grad_enabled(with_gradients),
        mock.patch.object(Operator, "_run", autospec=True, side_effect=Operator._run) as run,
    ):
        result = model(x)
    assert torch.equal(result.indices, expected.indices)
    dense.assert_close(result.features, expected.features)
    return Counter(call.args[0].name for call in run.call_args_list if call.args[0].name.startswith("convolve"))


@pytest.mark.parametrize("rows", [0, 1, 30])
def test_each_kind_of_block_is_folded(rows):
    model = sparse.SparseSequential(
        block(),
        SparseResidual(lambda: sparse.SubMConv2d(6, 6, 3), nn.BatchNorm1d, 6),
        sparse.SparseConv2d(6, 4, 3, stride=2, bias=False),
        nn.BatchNorm1d(4),
        nn.LeakyReLU(),
    )
    x = dense.random_tensor([9, 9], 5, rows)
    assert products_in_a_right_run(with_statistics(model), x) == {"convolve_and_normalise": 4}


class Doubled(sparse.SubMConv2d):
    def forward(self, x):
        return super().forward(x.replace_feature(2 * x.features))


CHANGES = {
    "training": lambda model: model.train(),
    "a hook on the norm": lambda model: model[1].register_forward_hook(lambda _, __, output: output + 1),
    "a hook on the convolution": lambda model: model[0].register_forward_hook(lambda _, __, output: output + output),
    "a subclass": lambda model: model.__setitem__(0, Doubled(5, 6, 3)),
    "no running statistics": lambda model: model.__setitem__(1, nn.BatchNorm1d(6, track_running_stats=False).eval()),
}


@pytest.mark.parametrize("change", CHANGES)
def test_changed_layers_are_really_called(change):
    model = block()
    CHANGES[change](model)
    assert products_in_a_right_run(model, dense.random_tensor([9, 9], 5, 30)) == {"convolve": 1}


def test_nothing_is_folded_for_a_gradient_or_for_duplicates():
    x = dense.random_tensor([9, 9], 5, 30)
    assert products_in_a_right_run(block(), x, with_gradients=True) == {"convolve": 1}
    twice = sparse.SparseConvTensor(torch.randn(60, 5), x.indices.repeat(2, 1), [9, 9], x.batch_size)
    assert products_in_a_right_run(block(), twice) == {"convolve": 1}
