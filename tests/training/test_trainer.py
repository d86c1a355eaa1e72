import errno
import itertools
import json
import os
import shutil

import numpy as np
import pytest
import torch
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from harness.faults import Faults
from harness.runs import pcdet, same_tensors
from pcdet.config import load_config
from pcdet.training.checkpointing.run_folder import claim


def curves(runner):
    events = EventAccumulator(str(runner.output / "tensorboard")).Reload()
    return {tag: [event.value for event in events.Scalars(tag)] for tag in events.Tags()["scalars"]}


def interrupt_at(step):
    return [{"kind": "sigterm", "step": step, "times": 1}]


def test_a_run_learns_validates_and_keeps_its_files(runner):
    result = runner.train("--epochs", 12, "--val_interval", 5, "--max_ckpt_save_num", 2, validate=True)
    assert result.status == 0
    assert "simulated" in result.output
    assert {path.name for path in (runner.output / "ckpt").iterdir()} == {
        "best.pth",
        "checkpoint_epoch_11.pth",
        "checkpoint_epoch_12.pth",
    }
    scores = {}
    for path in runner.output.glob("eval/*/*/val/metrics.json"):
        epoch = int(path.parts[-3].removeprefix("epoch_"))
        scores[epoch] = json.loads(path.read_text())
    assert set(scores) == {5, 10, 12}
    assert runner.checkpoint("best")["score"] == max(metrics["Car_3d/moderate_R40"] for metrics in scores.values())
    assert json.loads((runner.output / "metrics.json").read_text()) == scores[12]
    assert (runner.output / "preview.png").read_bytes().startswith(b"\x89PNG")
    saved = load_config(runner.output / "tiny.yaml")
    assert (saved.OPTIMIZATION.NUM_EPOCHS, saved.DATA_CONFIG.DATASET) == (12, "KittiDataset")
    loss = curves(runner)["train/loss"]
    assert len(loss) == 48
    assert np.mean(loss[-8:]) < 0.8 * np.mean(loss[:4])


@pytest.mark.parametrize("amp_dtype", ["bfloat16", "float16"])
def test_mixed_precision(runner, clean_run, amp_dtype):
    assert runner.train("--use_amp", "--set", "OPTIMIZATION.AMP_DTYPE", amp_dtype, validate=True).status == 0
    assert (runner.incidents(), runner.weights()["global_step"]) == ([], 12)
    assert 0 < abs(curves(runner)["train/loss"][0] / curves(clean_run)["train/loss"][0] - 1) < 0.02


def test_resuming_mid_epoch_gives_the_same_bits(runner, clean_run):
    assert runner.train(faults=interrupt_at(5), validate=True).status == 143
    assert (runner.checkpoint("latest_model")["epoch"], runner.checkpoint("latest_model")["position"]) == (1, 4)
    assert "step 6 of 12" in runner.train("--pretrained_model", "not read").output
    assert same_tensors(runner.weights(), clean_run.weights())
    assert curves(runner)["train/loss"] == curves(clean_run)["train/loss"]
    assert "completes the training" in runner.train().output


def test_a_damaged_checkpoint_falls_back_aloud_but_never_to_nothing(runner, clean_run):
    runner.train(faults=interrupt_at(5))
    (runner.output / "ckpt" / "latest_model.pth").write_bytes(b"PK")
    assert "using checkpoint_epoch_1.pth" in runner.train().output
    assert same_tensors(runner.weights(), clean_run.weights())
    assert runner.actions() == [("damaged_checkpoint", "fall_back")]
    for path in (runner.output / "ckpt").iterdir():
        path.write_bytes(b"")
    result = runner.train()
    assert (result.status, "no other checkpoint" in result.output) == (1, True)


def test_a_full_disk_loses_nothing_and_training_goes_on(runner, clean_run, monkeypatch):
    runner.train(faults=interrupt_at(1))
    saved = (runner.output / "ckpt" / "latest_model.pth").read_bytes()
    real = os.fsync

    def no_room_for_checkpoints(descriptor):
        if os.fstat(descriptor).st_size > 50_000:
            raise OSError(errno.ENOSPC, "No space left on device")
        real(descriptor)

    with monkeypatch.context() as patch:
        patch.setattr(os, "fsync", no_room_for_checkpoints)
        result = runner.train()
    assert (result.status, "Epoch 3/3" in result.output, "No space left" in result.output) == (1, True, True)
    assert [path.read_bytes() for path in (runner.output / "ckpt").iterdir()] == [saved]
    assert runner.train().status == 0
    assert same_tensors(runner.weights(), clean_run.weights())


def test_a_last_save_that_failed_is_made_up_for(runner, clean_run):
    shutil.copytree(clean_run.output, runner.output)
    (runner.output / "ckpt" / "checkpoint_epoch_3.pth").rename(runner.output / "ckpt" / "latest_model.pth")
    runner.train()
    assert same_tensors(runner.weights(), clean_run.weights())


def test_a_changed_config_is_reported(runner):
    runner.train("--epochs", 1)
    output = runner.train(
        "--epochs", 2, "--seed", 1, "--set", "DATA_CONFIG.DATA_PROCESSOR.2.MAX_POINTS_PER_VOXEL", 2
    ).output
    for line in ("NUM_EPOCHS: 1 -> 2", "DATA_PROCESSOR.2.MAX_POINTS_PER_VOXEL: 3 -> 2", "seed: 666 -> 1", "redrawn"):
        assert line in output
    assert "of another kind" in runner.train("--set", "OPTIMIZATION.OPTIMIZER", "sgd").output
    assert "cannot resume" in runner.train("--set", "MODEL.BACKBONE_3D.OUT_CHANNELS", 4).output


def test_going_back_with_ckpt_moves_the_later_checkpoints_aside(runner, clean_run):
    shutil.copytree(clean_run.output, runner.output)
    runner.train("--ckpt", runner.output / "ckpt" / "checkpoint_epoch_1.pth", faults=interrupt_at(4))
    assert len(list(runner.output.glob("ckpt/superseded_*/checkpoint_epoch_[23].pth"))) == 2
    assert "step 5 of 12" in runner.train().output
    assert same_tensors(runner.weights(), clean_run.weights())


def test_pretrained_weights_start_a_new_run(runner, clean_run):
    start = clean_run.output / "ckpt" / "checkpoint_epoch_3.pth"
    result = runner.train("--pretrained_model", start, "--epochs", 1, "--set", "MODEL.DENSE_HEAD.NUM_DIR_BINS", 4)
    assert "2 of another shape: dense_head.conv_dir_cls.weight" in result.output
    assert curves(runner)["train/rpn_loss_cls"][0] < curves(clean_run)["train/rpn_loss_cls"][0]


def test_two_runs_cannot_share_a_folder(runner, monkeypatch):
    monkeypatch.setattr("pcdet.training.checkpointing.run_folder._LOCK_WAIT", 0)
    with claim(runner.output):
        result = runner.train()
    assert (result.status, "another run is using" in result.output) == (1, True)


def test_a_learned_budget_is_saved_at_once_and_outlives_a_restart(runner):
    too_large = {"kind": "oom", "frames_above": 1}
    lost = {"kind": "error", "message": "an illegal memory access", "step": 1}  # after which nothing is saved
    assert runner.train(faults=[too_large, lost]).status == 75
    runner.train("--epochs", 1)
    causes = [cause for cause, _ in runner.actions()]
    assert "over_voxel_budget" in causes[causes.index("process_death") :]


def test_endless_nans_stop_the_run_with_a_diagnosis_and_its_last_good_checkpoint(runner, clean_run):
    result = runner.train("--set", "OPTIMIZATION.GUARD.MAX_SKIPS_IN_A_ROW", 1, faults=[{"kind": "nan", "step": 1}])
    assert result.status == 1
    for text in ("2 steps in a row were skipped", "non_finite (2)", "last good checkpoint is", "2  non_finite"):
        assert text in result.output
    assert curves(runner)["incidents/non_finite"][0] == 1
    assert {"step", "rank", "frames", "voxels", "cause", "action"} <= runner.incidents()[0].keys()
    assert runner.train().status == 0
    assert same_tensors(runner.weights(), clean_run.weights())


@pytest.mark.filterwarnings("ignore:.*backward hook")
def test_a_fault_from_a_backward_hook_on_every_module(runner, clean_run):
    calls = itertools.count()

    def fail_once(module, *_):
        if next(calls) == 50:
            raise RuntimeError("once")

    with torch.nn.modules.module.register_module_full_backward_hook(fail_once):
        assert runner.train().status == 0
    assert runner.actions() == [("unknown", "retry")]
    assert same_tensors(runner.weights(), clean_run.weights())


def test_a_short_run_in_which_nothing_trained_fails(runner):
    result = runner.train("--epochs", 1, faults=[{"kind": "nan"}])
    assert (result.status, "every step was skipped" in result.output) == (1, True)


def test_bad_frames_are_counted_and_reported_once(runner, kitti):
    runner.data = kitti
    scans = kitti / "training" / "velodyne"
    (scans / "000000.bin").write_bytes(b"")
    (scans / "000001.bin").write_bytes(b"cut off")
    np.full((9, 4), np.nan, np.float32).tofile(scans / "000002.bin")
    result = runner.train("--batch_size", 1)
    assert (result.status, result.output.count("000001.bin")) == (0, 1)
    assert sorted(runner.actions()) == [
        *[("no_voxels", "leave_out")] * 6,
        ("non_finite_points", "remove_points"),
        ("unreadable_file", "set_aside"),
    ]
    assert runner.weights()["global_step"] == 3 * 5


@pytest.mark.parametrize(
    ("fault", "finding"),
    [
        ({"kind": "nan"}, "the output of backbone_2d.blocks.0 (DeduplicatedSequential)"),
        ({"kind": "nan", "backward": True}, "the gradient of backbone_2d.blocks.0.3 (ReLU)"),
    ],
)
def test_replay_names_the_module(runner, fault, finding):
    runner.train(faults=[fault | {"step": 6, "times": 1}])
    [incident] = runner.incidents()
    assert "Every output and gradient is finite" in pcdet("replay", runner.output, "--device", "cpu").output
    injected = Faults([fault | {"step": 6}], runner.folder)
    try:
        output = pcdet("replay", runner.output / "incidents.jsonl", "--incident", 1, "--device", "cpu").output
    finally:
        injected.remove()
    assert f"Frames: {', '.join(incident['frames'])}" in output
    assert f"The first non-finite value is in {finding}" in output
