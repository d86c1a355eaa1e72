"""Steps that are finite, but far beyond the recent ones."""

import copy
import json

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

from harness.runs import pcdet, same_tensors
from pcdet.training import GuardedStep, GuardSettings
from pcdet.training.guard.snapshot import BufferSnapshot
from pcdet.training.guard.spike_meter import LevelMeter


class Toy:
    def __init__(self, frozen_norm=False, **settings):
        torch.manual_seed(0)
        self.model = nn.Sequential(nn.Linear(3, 8), nn.BatchNorm1d(8, momentum=0.01), nn.Linear(8, 1))
        if frozen_norm:
            self.model.append(nn.BatchNorm1d(1).eval())
            self.model[3].running_var.fill_(7)
        self.optimizer = torch.optim.Adam(self.model.parameters())
        self.guard = GuardedStep(self.model, self.optimizer, GuardSettings(**settings), loss_fn=self.loss)

    @staticmethod
    def loss(model, batch):
        return model(batch["x"].flatten(0, 1)).square().mean() * batch["weight"]

    def step(self, seed, scale=1.0, weight=1.0):
        x = 10 * scale * torch.randn(2, 32, 3, generator=torch.Generator().manual_seed(seed))
        return self.guard({"batch_size": 2, "frame_id": [f"{seed}a", f"{seed}b"], "x": x, "weight": weight})

    def state(self):
        moments = {}
        for number, state in enumerate(self.optimizer.state.values()):
            moments |= {f"{number}.{name}": value for name, value in state.items()}
        return copy.deepcopy(self.model.state_dict() | moments)


def plant_extreme_point(kitti, frame, value=4294967295):
    """On the road ahead, where no object is cut out for ground-truth sampling."""
    path = kitti / "training" / "velodyne" / f"{frame}.bin"
    points = np.fromfile(path, np.float32).reshape(-1, 4)
    np.vstack([points, np.float32([[20, 0, 0.9, value]])]).tofile(path)


@given(st.sampled_from([0.01, 0.1, 1.0]), st.integers(1, 4), st.floats(0.1, 1e4), st.floats(-100, 100))
def test_the_meter_recovers_what_batch_norm_has_seen(momentum, micro_batches, scale, offset):
    norm = nn.BatchNorm1d(5, momentum=momentum)
    snapshot = BufferSnapshot(norm)
    x = offset + scale * torch.randn(200, 5, generator=torch.Generator().manual_seed(0))
    for _ in range(micro_batches):
        norm(x)
    seen, before = LevelMeter(norm, snapshot, x.device).measure(micro_batches)
    assert seen.item() == pytest.approx((x.var(0) + x.mean(0) ** 2).mean().item(), rel=1e-2)
    assert before.item() == 1


@pytest.mark.parametrize("clean_steps", [1, 3, 60])
@pytest.mark.parametrize(("damage", "place"), [({"scale": 1e3}, "the input of 1"), ({"weight": 1e6}, "gradient")])
def test_a_spike_leaves_no_trace_and_names_its_frames(clean_steps, damage, place):
    toy = Toy()
    assert all(toy.step(seed).committed for seed in range(clean_steps))
    before = toy.state()
    remembered = toy.guard.state_dict()
    result = toy.step(99, **damage)
    [incident] = result.incidents
    assert (result.committed, incident.cause, incident.frames) == (False, "spike", ["99a", "99b"])
    assert place in incident.detail
    assert same_tensors(toy.state(), before)
    assert toy.guard.state_dict() == remembered
    assert toy.step(100).committed


@pytest.mark.parametrize("settings", [{}, {"frames_per_pass": 1}])
@pytest.mark.parametrize(
    "steps",
    [
        [{"scale": 1e4}] * 12,  # raw intensities, from the start
        [{"scale": 1.5**step} for step in range(30)],  # a drift
        [{"scale": 0}, *[{}] * 12],  # a first batch of next to nothing
        [*[{"weight": 1e-7}] * 60, {}],  # a long stretch of frames without objects
    ],
    ids=["large", "drifting", "empty start", "negatives"],
)
def test_unusual_but_sound_data_raises_no_alarm(steps, settings):
    toy = Toy(**settings)
    assert [toy.step(seed, **step).incidents for seed, step in enumerate(steps)] == [[]] * len(steps)


def test_a_mild_spike_is_skipped_but_a_lasting_change_of_that_size_is_accepted():
    toy = Toy()
    scales = [1] * 12 + [5, 1] + [5] * 6  # 25 times the mean square
    committed = [toy.step(seed, scale).committed for seed, scale in enumerate(scales)]
    assert committed[12:] == [False, True, False, False, False, True, True, True]


def test_the_decision_outlives_a_restart_and_can_be_turned_off():
    first = Toy()
    for seed in range(4):
        first.step(seed)
    state = json.loads(json.dumps(first.guard.state_dict()))  # plain values only
    for settings, committed in (({}, False), ({"spike_factor": None}, True)):
        resumed = Toy(**settings)
        resumed.guard.load_state_dict(state)
        assert resumed.step(4, scale=100).committed == committed


def test_a_spike_in_the_very_first_step_is_found_by_the_next_ones():
    toy = Toy(frozen_norm=True)
    results = [toy.step(seed, scale=1e6 if seed == 0 else 1) for seed in range(12)]
    [incident] = [incident for result in results for incident in result.incidents]
    assert (incident.cause, incident.action, incident.frames) == ("spike", "roll_back", ["0a", "0b"])
    assert toy.model[1].running_var.max() < 100
    assert toy.model[3].running_var == 7


@pytest.mark.parametrize("step", [0, 5])
def test_a_run_with_a_spike_has_the_bits_of_one_that_skipped_that_batch(runner, step):
    """Stopped and resumed in between, too."""
    runner.train(faults=[{"kind": "nan", "step": step, "times": 1}])
    expected = runner.weights()
    [skipped] = runner.incidents()
    runner.move_on("spiked")
    plan = [
        {"kind": "spike", "step": step, "frame": skipped["frames"][0]},
        {"kind": "sigterm", "step": 1, "times": 1},
    ]
    assert [runner.train(faults=plan).status for _ in range(2)] == [143, 0]
    assert same_tensors(runner.weights(), expected)
    last = runner.incidents()[-1]
    assert (last["cause"], last["action"], last["frames"]) == ("spike", "skip", skipped["frames"])


def test_one_extreme_point_is_named_by_training_replay_and_check(runner, kitti):
    runner.data = kitti
    plant_extreme_point(kitti, "000005")
    assert runner.train().status == 0
    skips = [incident for incident in runner.incidents() if incident["action"] == "skip"]
    assert [(skip["cause"], "000005" in skip["frames"]) for skip in skips] == [("spike", True)] * 3
    assert max(value.max() for key, value in runner.weights().items() if key.endswith("running_var")) < 100
    assert "4.295e+09, as intensity in frame 000005" in pcdet("replay", runner.output, "--device", "cpu").output
    assert runner.findings()["extreme_values"] == ["000005"]


def test_check_names_a_scan_on_another_scale_but_not_a_bright_point(runner, kitti):
    runner.data = kitti
    plant_extreme_point(kitti, "000001", 200)
    path = kitti / "training" / "velodyne" / "000009.bin"
    (np.fromfile(path, np.float32).reshape(-1, 4) * np.float32([1, 1, 1, 255])).tofile(path)
    assert runner.findings()["extreme_values"] == ["000009"]
