"""Muon against the singular value decomposition, the iteration as it is published, and torch's AdamW."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

from harness.runs import same_tensors
from pcdet.io.checkpoints import read_checkpoint
from pcdet.training import GuardedStep
from pcdet.training.muon import Muon, orthogonalised


@given(st.integers(0, 2**31), st.integers(2, 40), st.integers(2, 200), st.sampled_from([1e-8, 1, 1e6]))
def test_the_iteration_works_on_the_singular_values_alone(seed, rows, columns, size):
    torch.manual_seed(seed)
    matrix = size * torch.randn(rows, columns) * torch.rand(rows, 1) ** 2
    left, values, right = torch.linalg.svd(matrix.double(), full_matrices=False)
    values = values / values.norm()
    is_notable = values > 0.002
    for _ in range(5):
        values = 3.4445 * values - 4.775 * values**3 + 2.0315 * values**5
    assert ((values - 0.95).abs() < 0.3)[is_notable].all()
    torch.testing.assert_close(orthogonalised(matrix).double(), left * values @ right, atol=5e-3, rtol=0)


def test_no_gradient_gives_no_update():
    assert not orthogonalised(torch.zeros(16, 20)).any()


def test_narrow_layers_follow_adamw_and_hidden_ones_move_as_far():
    def trained(make_optimizer):
        torch.manual_seed(0)
        layers = nn.ModuleList([nn.Linear(3, 20), nn.Conv2d(8, 16, 3, bias=False)])
        first = layers[1].weight.detach().clone()
        optimizer = make_optimizer(layers.parameters(), lr=0.01, betas=(0.9, 0.99), weight_decay=0.1)

        def loss(layers, batch):
            return layers[0](batch["x"]).square().mean() + (layers[1].weight * batch["direction"]).sum()

        step = GuardedStep(layers, optimizer, loss_fn=loss)
        direction = torch.randn_like(first)
        for _ in range(3):
            step({"batch_size": 1, "x": torch.randn(1, 3), "direction": direction})
        return layers[0].state_dict(), (layers[1].weight.detach() - first * 0.999**3), direction

    narrow, moved, direction = trained(Muon)
    torch.testing.assert_close(narrow, trained(torch.optim.AdamW)[0])
    assert moved.square().mean().sqrt() == pytest.approx(3 * 0.2 * 0.01, rel=0.25)
    assert torch.cosine_similarity(moved.flatten(), direction.flatten(), dim=0) < -0.9


def test_a_run_resumes_exactly(runner):
    flags = "--no_validation", "--epochs", 2, "--set", "OPTIMIZATION.OPTIMIZER", "muon_onecycle"
    assert runner.train(*flags).status == 0
    last = runner.output / "ckpt" / "checkpoint_epoch_2.pth"
    expected = read_checkpoint(last)["model_state"]
    for file in last.parent.iterdir():
        if file.name != "checkpoint_epoch_1.pth":
            file.unlink()
    assert runner.train(*flags).status == 0
    assert same_tensors(read_checkpoint(last)["model_state"], expected)
