"""Synchronised BatchNorm in one process. `harness/two_ranks.py` has it on two."""

import copy

import pytest
import torch
from torch import nn

from pcdet.training.sync_norm import SyncBatchNorm, synchronise_batch_norm


class OwnNorm(nn.BatchNorm1d):
    pass


def test_the_replacements_share_the_tensors_the_hooks_and_the_mode():
    shared = nn.BatchNorm1d(3)
    model = nn.Sequential(shared, nn.Sequential(nn.Linear(3, 3), shared), nn.BatchNorm1d(3).eval(), OwnNorm(3))
    calls = []
    shared.register_forward_hook(lambda *_: calls.append(1))

    def tensors():
        return [(key, id(tensor)) for key, tensor in model.state_dict(keep_vars=True).items()]

    before = tensors()
    synchronise_batch_norm(model)
    model(torch.randn(5, 3))

    assert [type(layer) for layer in model] == [SyncBatchNorm, nn.Sequential, SyncBatchNorm, OwnNorm]
    assert type(shared) is nn.BatchNorm1d
    assert model[1][1] is model[0]
    assert tensors() == before
    assert (model[0].training, model[2].training) == (True, False)
    assert len(calls) == 2


@pytest.mark.parametrize(
    "options", [{"eps": 0.1, "momentum": 0.3}, {"momentum": None}, {"affine": False}, {"track_running_stats": False}]
)
def test_alone_it_is_torchs_batch_norm(options):
    plain = nn.Sequential(nn.Conv2d(2, 3, 1, bias=False), nn.BatchNorm2d(3, **options)).double()
    synchronised = copy.deepcopy(plain)
    synchronise_batch_norm(synchronised)
    for _ in range(2):
        x = torch.randn(4, 2, 3, 5, dtype=torch.float64)
        expected = plain(x)
        output = synchronised(x)
        torch.testing.assert_close(output, expected)
        expected.exp().sum().backward()
        output.exp().sum().backward()
    torch.testing.assert_close(synchronised[0].weight.grad, plain[0].weight.grad)
    torch.testing.assert_close(synchronised.state_dict(), plain.state_dict())
