import numpy as np
import pytest
import torch
from torch import nn

from pcdet.training import GuardedStep
from pcdet.training.optimizers import apply_schedule, build_optimizer
from pcdet.training.settings import OptimizationSettings


def settings(**keys):
    usual = {"BATCH_SIZE_PER_GPU": 1, "NUM_EPOCHS": 10, "OPTIMIZER": "adam_onecycle", "LR": 0.003, "WEIGHT_DECAY": 0.01}
    return OptimizationSettings.model_validate(usual | keys)


@pytest.mark.parametrize(
    ("step", "lr", "beta1"),
    [(0, 3e-4, 0.95), (200, 1.65e-3, 0.9), (400, 3e-3, 0.85), (700, 1.500015e-3, 0.9), (999, 5.056e-8, 0.95)],
)
def test_one_cycle(step, lr, beta1):
    optimizer = build_optimizer(nn.Linear(1, 1), settings())
    apply_schedule(optimizer, settings(), step, steps_per_epoch=100)
    assert (optimizer.param_groups[0]["lr"], *optimizer.param_groups[0]["betas"]) == pytest.approx(
        (lr, beta1, 0.99), rel=1e-4
    )


def test_warm_up_and_drops():
    stepped = settings(OPTIMIZER="sgd", LR=1, DECAY_STEP_LIST=[2, 4], LR_CLIP=0.05, LR_WARMUP=True)
    optimizer = build_optimizer(nn.Linear(1, 1), stepped)
    rates = [apply_schedule(optimizer, stepped, step, 2) for step in range(9)]
    assert rates == pytest.approx([0.1, 0.55, 1, 1, 0.1, 0.1, 0.1, 0.1, 0.05])


@pytest.mark.parametrize("name", ["adam_onecycle", "adam", "sgd"])
def test_the_guarded_step_equals_a_plain_loop(name):
    ours = nn.Linear(3, 2)
    plain = nn.Linear(3, 2)
    plain.load_state_dict(ours.state_dict())
    plain_optimizer = {
        "adam_onecycle": torch.optim.AdamW(plain.parameters(), 0.003, (0.9, 0.99), weight_decay=0.01),
        "adam": torch.optim.Adam(plain.parameters(), 0.003, weight_decay=0.01),
        "sgd": torch.optim.SGD(plain.parameters(), 0.003, momentum=0.9, weight_decay=0.01),
    }[name]
    optimizer = build_optimizer(ours, settings(OPTIMIZER=name))
    step = GuardedStep(
        ours, optimizer, max_grad_norm=1.5, loss_fn=lambda model, batch: model(batch["x"]).square().mean()
    )
    for size in (0.1, 5, 1, 9):
        x = size * torch.randn(4, 3)
        plain_optimizer.zero_grad()
        plain(x).square().mean().backward()
        norm = nn.utils.clip_grad_norm_(plain.parameters(), 1.5)
        plain_optimizer.step()
        assert step({"batch_size": 4, "x": x}).grad_norm == pytest.approx(norm.item())
    torch.testing.assert_close(ours.state_dict(), plain.state_dict(), atol=1e-7, rtol=1e-6)


def test_one_cycle_equals_openpcdets(shared):
    values = np.load(shared / "reference" / "onecycle.npz")
    model = nn.Sequential(nn.Linear(4, 3), nn.BatchNorm1d(3))
    model.load_state_dict(
        {key: torch.from_numpy(values[f"initial/{key}"]) for key, _ in model.named_parameters()}, strict=False
    )

    def with_stored_gradient(model, batch):
        return sum(
            (p * torch.from_numpy(values[f"grads/{key}"][batch["step"]])).sum() for key, p in model.named_parameters()
        )

    optimizer = build_optimizer(model, settings())
    guard = GuardedStep(model, optimizer, max_grad_norm=10, loss_fn=with_stored_gradient)
    for step in range(100):
        assert apply_schedule(optimizer, settings(), step, 10) == pytest.approx(values["lr"][step])
        assert optimizer.param_groups[1]["betas"][0] == pytest.approx(values["beta1"][step])
        if step < 10:
            assert guard({"batch_size": 1, "step": step}).grad_norm == pytest.approx(values["total_grad_norm"][step])
            for key, parameter in model.named_parameters():
                np.testing.assert_allclose(parameter.detach(), values[f"after/{key}"][step], atol=1e-6, rtol=0)


def test_cosine_annealing_cycles_the_first_beta_and_adamw_warms_up_and_drops():
    def schedule(name, steps, **keys):
        own = settings(OPTIMIZER=name, LR=0.3, MOMS=[0.9, 0.8], **keys)
        optimizer = build_optimizer(nn.Linear(1, 1), own)
        return [(apply_schedule(optimizer, own, step, 10), optimizer.param_groups[0]["betas"][0]) for step in steps]

    rates, betas = zip(*schedule("adam_cosineanneal", [0, 20, 40, 70], WARMUP_ITER=5), strict=True)
    assert (rates[0], betas) == (pytest.approx(0.1), pytest.approx((0.9, 0.85, 0.8, 0.85)))
    rates, betas = zip(*schedule("adamw", [0, 2, 4, 45], WARMUP_ITER=4, DIV_FACTOR=3, DECAY_STEP_LIST=[4]), strict=True)
    assert (rates, set(betas)) == (pytest.approx((0.1, 0.2, 0.3, 0.03)), {0.9})
