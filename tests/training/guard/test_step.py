"""The guarded step, as someone would use it in a loop of their own."""

import copy
import random
import weakref

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

from harness.faults import Faults
from harness.runs import same_tensors, tiny_batch, tiny_experiment
from pcdet.models.batch_parts import frame_sizes, select_frames
from pcdet.training import GuardedStep, GuardSettings, RestartNeeded, TrainingStopped
from pcdet.training.guard.micro_batches import MicroBatchPlan
from pcdet.training.guard.recompute import recomputing
from pcdet.training.guard.runner import detector_loss
from pcdet.training.guard.voxel_budget import LIFETIME, VoxelBudget

LOST_TENSOR = {"kind": "error", "message": "unsupported scalarType", "backward": True}


class Setup:
    def __init__(self, settings=None, frozen_norms=False, **options):
        torch.manual_seed(0)
        self.model = tiny_experiment("").build_model()
        self.model.backbone_2d.blocks[0].append(nn.Dropout(0 if frozen_norms else 0.2))
        for module in self.model.modules():
            if frozen_norms and isinstance(module, nn.modules.batchnorm._BatchNorm):
                module.eval()
        self.optimizer = torch.optim.AdamW(self.model.parameters())
        self.step = GuardedStep(self.model, self.optimizer, GuardSettings(**settings or {}), **options)

    def state(self):
        """Everything that a step may change."""
        moments = {
            f"{i}.{name}": v for i, own in self.optimizer.state_dict()["state"].items() for name, v in own.items()
        }
        return copy.deepcopy(self.model.state_dict() | moments | {"generator": torch.get_rng_state()})

    def gradient(self):
        return torch.cat([parameter.grad.flatten() for parameter in self.model.parameters()])


@pytest.fixture(scope="module")
def batch(scenes):
    return tiny_batch(scenes)


@pytest.fixture
def inject(tmp_path):
    installed = []
    yield lambda *plan: installed.append(Faults(plan, tmp_path))
    for faults in installed:
        faults.remove()


def actions(result):
    return [incident.action.value for incident in result.incidents]


@pytest.mark.parametrize("fault", [LOST_TENSOR, {"kind": "oom"}, {"kind": "oom", "backward": True}])
def test_a_retry_gives_the_bits_of_an_undisturbed_step(batch, inject, fault):
    clean = Setup()
    clean.step(batch)
    expected, disturbed = clean.state(), Setup()
    inject(fault | {"times": 1})
    assert actions(disturbed.step(batch)) == ["retry"]
    assert same_tensors(disturbed.state(), expected)


@pytest.mark.parametrize(
    ("fault", "expected"),
    [(LOST_TENSOR, ["retry", "skip"]), ({"kind": "nan"}, ["skip"]), ({"kind": "nan", "backward": True}, ["skip"])],
)
@pytest.mark.parametrize("amp_dtype", [None, torch.float16])
def test_a_skipped_step_leaves_no_trace(batch, inject, fault, expected, amp_dtype):
    setup = Setup(max_grad_norm=10, amp_dtype=amp_dtype, initial_loss_scale=4)
    setup.step(batch)
    before, guard_before = setup.state(), setup.step.state_dict()
    inject(fault)
    result = setup.step(batch)
    assert (result.committed, actions(result), result.incidents[-1].frames) == (False, expected, batch["frame_id"])
    assert same_tensors(setup.state(), before)
    assert setup.step.state_dict() == guard_before
    assert not setup.gradient().any()


def test_a_retry_draws_the_same_numbers_and_holds_no_old_activations(batch):
    draws, activations = [], []

    def loss_fn(model, part):
        assert not any(reference() for reference in activations)
        draws.append((random.random(), np.random.rand()))  # noqa: NPY002
        loss, _ = detector_loss(model, part)
        activations.append(weakref.ref(loss))
        if len(draws) == 1:
            raise RuntimeError("once")
        return loss

    assert Setup(loss_fn=loss_fn).step(batch).committed
    assert draws[0] == draws[1]


def test_statistics_that_overflow_are_not_kept(batch):
    setup = Setup()
    before = setup.state()
    assert not setup.step(batch | {"voxels": batch["voxels"] * 1e20}).committed
    assert same_tensors(setup.state(), before)


def test_a_bug_is_raised_as_it_is(batch, inject):
    setup = Setup()
    before = setup.state()
    inject({"kind": "bug", "backward": True})
    with pytest.raises(TypeError, match="a bug in the model"):
        setup.step(batch)
    assert same_tensors(setup.state(), before)


def test_a_lost_device_and_a_failed_update_need_a_restart(batch, inject):
    setup = Setup()
    assert len(setup.optimizer.state) == len(list(setup.model.parameters()))  # allocated ahead

    def exhausted(*_):
        raise torch.OutOfMemoryError

    setup.optimizer.register_step_pre_hook(exhausted)
    with pytest.raises(RestartNeeded, match="cannot be undone"):
        setup.step(batch)
    inject({"kind": "error", "message": "CUDA error: device-side assert triggered"})
    with pytest.raises(RestartNeeded, match="device-side assert"):
        setup.step(batch)


def test_float16_overflow_is_no_incident_and_costs_no_batch(batch):
    setup = Setup(amp_dtype=torch.float16, initial_loss_scale=2.0**20)
    result = setup.step(batch)
    assert (result.committed, result.incidents) == (True, [])
    assert 1 < setup.step.state_dict()["loss_scale"] < 2.0**20
    assert result.grad_norm == pytest.approx(Setup().step(batch).grad_norm, rel=0.1)


@pytest.mark.parametrize(
    ("settings", "fault"),
    [
        ({"frames_per_pass": 3}, None),
        ({"voxel_budget": 1}, None),
        ({}, {"kind": "oom", "frames_above": 1, "backward": True}),
    ],
)
def test_a_split_batch_has_the_whole_ones_gradient(scenes, inject, settings, fault):
    batch, whole, split = tiny_batch(scenes, 5), Setup(frozen_norms=True), Setup(settings, frozen_norms=True)
    expected, sizes = whole.step(batch), []
    split.model.register_forward_pre_hook(lambda _, inputs: sizes.append(inputs[0]["batch_size"]))
    inject(*[fault] * bool(fault))
    result = split.step(batch)
    assert sizes[-1] < 5
    assert (split.gradient() - whole.gradient()).norm() <= 1e-5 * whole.gradient().norm()
    assert result.losses == pytest.approx(expected.losses, rel=1e-5)
    assert {state["step"].item() for state in split.optimizer.state.values()} == {1}


def test_the_ladder_ends_by_skipping_one_frame(batch, inject):
    setup, others = Setup(frozen_norms=True), Setup(frozen_norms=True)
    others.step(select_frames(batch, [0, 2, 3]))
    inject({"kind": "oom", "frame": batch["frame_id"][1]})
    result = setup.step(batch)
    assert actions(result) == ["retry", "split", "split", "recompute", "thin", "thin", "thin", "skip"]
    assert (result.frames, result.incidents[-1].frames) == (3, batch["frame_id"][1:2])
    assert (setup.gradient() - others.gradient()).norm() <= 1e-5 * others.gradient().norm()
    assert not result.learned_limit  # size was not the trouble, so nothing is learned


def test_thinning_keeps_as_much_as_fits(batch, inject):
    frame = select_frames(batch, [0])
    inject({"kind": "oom", "voxels_above": len(frame["voxels"]) // 3})
    result = Setup().step(frame)
    assert (result.committed, actions(result)) == (True, ["retry", "recompute", "thin", "thin"])
    assert "keeping 25%" in result.incidents[-1].detail


def test_a_learned_budget_spares_the_next_failure(batch, inject):
    first, second = Setup(), Setup()
    inject({"kind": "error", "message": "your data exceed int32 range", "voxels_above": 0.7 * len(batch["voxels"])})
    assert [own.cause.value for own in first.step(batch).incidents] == ["size_limit"]
    second.step.load_state_dict(first.step.state_dict())
    assert [own.cause.value for own in second.step(batch).incidents] == ["over_voxel_budget"]


def test_a_passing_shortage_teaches_nothing_but_a_lasting_one_does(batch, inject):
    setup = Setup()
    setup.step(batch)
    inject({"kind": "oom", "frames_above": 2})
    assert [setup.step(batch).learned_limit for _ in range(2)] == [False, True]
    assert actions(setup.step(batch)) == ["split"]


def test_a_limit_is_forgotten_in_the_end():
    limits = VoxelBudget().after_step(500, needed_split=1000, needed_recompute=float("inf"))
    for _ in range(LIFETIME + 1):
        assert limits.split_above == 900
        limits = limits.after_step(800, float("inf"), float("inf"))
    assert limits == VoxelBudget(proven=800)


def test_recomputation_gives_the_same_bits(batch):
    plain = Setup()
    plain.step(batch)
    expected, frugal, calls = plain.state(), Setup(), []
    frugal.step.load_state_dict({"limits": [[float("inf"), 0]]})
    frugal.model.backbone_3d.conv2[0][0].register_forward_hook(lambda *_: calls.append(1))
    frugal.step(batch)
    assert len(calls) == 3  # forward, its stage again, and its block again
    assert same_tensors(frugal.state(), expected)


def test_recomputation_keeps_fewer_activations(batch):
    model, kept = Setup().model, []

    def bytes_kept():
        kept.clear()
        with torch.autograd.graph.saved_tensors_hooks(lambda tensor: kept.append(tensor.nbytes), lambda _: None):
            model(batch)
        return sum(kept)

    with recomputing(model, torch.device("cpu")):
        frugal = bytes_kept()
    assert frugal < bytes_kept() / 2


@given(st.lists(st.integers(0, 50), max_size=9), st.none() | st.integers(1, 120), st.none() | st.integers(1, 4))
def test_passes_hold_every_frame_once_within_the_limits(sizes, budget, most):
    ladder = MicroBatchPlan(sizes, GuardSettings(voxel_budget=budget, frames_per_pass=most), VoxelBudget())
    assert sorted(frame for part in ladder.passes for frame in part.frames) == np.flatnonzero(sizes).tolist()
    for part in ladder.passes:
        assert len(part.frames) <= (most or 9)
        assert len(part.frames) == 1 or ladder.voxels(part) <= (budget or 450)


def test_voxels_without_points_and_frames_without_voxels_are_left_out(batch):
    clean = Setup()
    clean.step(select_frames(batch, [0, 1, 2]))
    expected, padded = clean.state(), Setup()
    counts = batch["voxel_num_points"].masked_fill(batch["voxel_coords"][:, 0] == 3, 0)
    result = padded.step(batch | {"voxel_num_points": counts})
    assert [(own.cause.value, own.frames) for own in result.incidents] == [("no_voxels", batch["frame_id"][3:])]
    assert same_tensors(padded.state(), expected)
    assert frame_sizes(batch)[3] > 0  # the caller's batch is as it was
    for _ in range(15):  # more than the skip budget, which is not for these
        assert not padded.step(batch | {"voxel_num_points": counts * 0}).committed
    assert same_tensors(padded.state(), expected)


@pytest.mark.parametrize(
    ("pattern", "steps", "message"), [([1], 4, "4 steps in a row"), ([0, 1], 8, "50% of the last 8")]
)
def test_the_skip_budget(pattern, steps, message):
    model = nn.Linear(1, 1)
    optimizer, settings = torch.optim.SGD(model.parameters()), GuardSettings(max_skips_in_a_row=3)
    step = GuardedStep(model, optimizer, settings, loss_fn=lambda model, batch: model(batch["x"]).sum())
    *allowed, last = [
        {"batch_size": 1, "x": torch.tensor([[torch.nan if bad else 1.0]])} for bad in (pattern * steps)[:steps]
    ]
    for own in allowed:
        step(own)
    with pytest.raises(TrainingStopped, match=rf"(?s){message}.*non_finite \(4\).*pcdet replay"):
        step(last)


def test_layers_can_be_frozen_between_steps(batch):
    setup = Setup()
    setup.step(batch)
    before = setup.state()
    setup.model.backbone_3d.requires_grad_(False)
    setup.step(batch)
    moved = {
        name.partition(".")[0] for name, value in setup.model.named_parameters() if not torch.equal(value, before[name])
    }
    assert moved == {"backbone_2d", "dense_head"}
