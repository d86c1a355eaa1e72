"""The guarded step, as someone would use it in a loop of their own."""

import copy
import random
import weakref

import numpy as np
import pytest
import torch
from torch import nn

from harness.faults import Faults
from harness.runs import same_tensors, tiny_batch, tiny_experiment
from pcdet.models.batch_parts import frame_sizes, select_frames
from pcdet.training import GuardedStep, GuardSettings, RestartNeeded, TrainingStopped
from pcdet.training.guard.recompute import recomputing
from pcdet.training.guard.runner import detector_loss

LOST_TENSOR = {"kind": "error", "message": "unsupported scalarType", "backward": True}


class Setup:
    """The tiny detector, with a layer that draws random numbers, and a guarded step over it."""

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
        moments = {}
        for number, state in self.optimizer.state_dict()["state"].items():
            moments |= {f"{number}.{name}": value for name, value in state.items()}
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


def causes(result):
    return [incident.cause.value for incident in result.incidents]


def actions(result):
    return [incident.action.value for incident in result.incidents]


@pytest.mark.parametrize("fault", [LOST_TENSOR, {"kind": "oom"}, {"kind": "oom", "backward": True}])
def test_a_retry_gives_the_bits_of_an_undisturbed_step(batch, inject, fault):
    clean = Setup()
    clean.step(batch)
    expected = clean.state()
    disturbed = Setup()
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
    before = setup.state()
    guard_before = setup.step.state_dict()
    inject(fault)
    result = setup.step(batch)
    assert (result.committed, actions(result), result.incidents[-1].frames) == (False, expected, batch["frame_id"])
    assert same_tensors(setup.state(), before)
    assert setup.step.state_dict() == guard_before
    assert not setup.gradient().any()


def test_a_retry_draws_the_same_numbers_and_holds_no_old_activations(batch):
    draws = []
    activations = []

    def loss_fn(model, micro_batch):
        assert not any(reference() for reference in activations)
        draws.append((random.random(), np.random.rand()))  # noqa: NPY002
        loss, _ = detector_loss(model, micro_batch)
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
    ("settings", "faults"),
    [
        ({"frames_per_pass": 3}, []),
        ({"voxel_budget": 1}, []),
        ({}, [{"kind": "oom", "frames_above": 1, "backward": True}]),
    ],
)
def test_a_split_batch_has_the_whole_ones_gradient(scenes, inject, settings, faults):
    batch = tiny_batch(scenes, 5)
    whole = Setup(frozen_norms=True)
    split = Setup(settings, frozen_norms=True)
    expected = whole.step(batch)
    sizes = []
    split.model.register_forward_pre_hook(lambda _, inputs: sizes.append(inputs[0]["batch_size"]))
    inject(*faults)
    result = split.step(batch)
    assert sizes[-1] < 5
    assert (split.gradient() - whole.gradient()).norm() <= 1e-5 * whole.gradient().norm()
    assert result.losses == pytest.approx(expected.losses, rel=1e-5)
    assert {state["step"].item() for state in split.optimizer.state.values()} == {1}


def test_recovery_ends_by_skipping_one_frame(batch, inject):
    setup = Setup(frozen_norms=True)
    others = Setup(frozen_norms=True)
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
    first = Setup()
    second = Setup()
    inject({"kind": "error", "message": "your data exceed int32 range", "voxels_above": 0.7 * len(batch["voxels"])})
    assert causes(first.step(batch)) == ["size_limit"]
    second.step.load_state_dict(first.step.state_dict())
    assert causes(second.step(batch)) == ["over_voxel_budget"]


def test_a_passing_shortage_teaches_nothing_but_a_lasting_one_does(batch, inject):
    setup = Setup()
    setup.step(batch)
    inject({"kind": "oom", "frames_above": 2})
    assert [setup.step(batch).learned_limit for _ in range(2)] == [False, True]
    assert actions(setup.step(batch)) == ["split"]


def test_recomputation_gives_the_same_bits(batch):
    plain = Setup()
    plain.step(batch)
    expected = plain.state()
    frugal = Setup()
    calls = []
    frugal.step.load_state_dict({"limits": [[float("inf"), 0]]})
    frugal.model.backbone_3d.conv2[0][0].register_forward_hook(lambda *_: calls.append(1))
    frugal.step(batch)
    assert len(calls) == 3  # forward, its stage again, and its block again
    assert same_tensors(frugal.state(), expected)


def test_recomputation_keeps_fewer_activations(batch):
    model = Setup().model
    kept = []

    def bytes_kept():
        kept.clear()
        with torch.autograd.graph.saved_tensors_hooks(lambda tensor: kept.append(tensor.nbytes), lambda _: None):
            model(batch)
        return sum(kept)

    with recomputing(model, torch.device("cpu")):
        frugal = bytes_kept()
    assert frugal < bytes_kept() / 2


def test_voxels_without_points_and_frames_without_voxels_are_left_out(batch):
    clean = Setup()
    clean.step(select_frames(batch, [0, 1, 2]))
    expected = clean.state()
    padded = Setup()
    counts = batch["voxel_num_points"].masked_fill(batch["voxel_coords"][:, 0] == 3, 0)
    result = padded.step(batch | {"voxel_num_points": counts})
    assert [(incident.cause.value, incident.frames) for incident in result.incidents] == [
        ("no_voxels", batch["frame_id"][3:])
    ]
    assert same_tensors(padded.state(), expected)
    assert frame_sizes(batch)[3] > 0  # the caller's batch is as it was
    for _ in range(15):  # more than the skip budget, which is not for these
        assert not padded.step(batch | {"voxel_num_points": counts * 0}).committed
    assert same_tensors(padded.state(), expected)


@pytest.mark.parametrize(
    ("pattern", "steps", "message"), [([torch.nan], 4, "4 steps in a row"), ([1.0, torch.nan], 8, "50% of the last 8")]
)
def test_the_skip_budget(pattern, steps, message):
    model = nn.Linear(1, 1)
    optimizer = torch.optim.SGD(model.parameters())
    settings = GuardSettings(max_skips_in_a_row=3)
    step = GuardedStep(model, optimizer, settings, loss_fn=lambda model, batch: model(batch["x"]).sum())
    *allowed, last = [{"batch_size": 1, "x": torch.tensor([[value]])} for value in (pattern * steps)[:steps]]
    for batch in allowed:
        step(batch)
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
