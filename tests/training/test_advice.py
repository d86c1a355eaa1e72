"""Each piece of advice that a training run gives is followed here, and must work."""

import re
import shlex
import shutil

import numpy as np
import pytest
import torch

from harness.faults import Faults
from harness.runs import pcdet, same_tensors

IMPATIENT = "--set", "OPTIMIZATION.GUARD.MAX_SKIPS_IN_A_ROW", 1, "OPTIMIZATION.GUARD.THINNEST_SHARE", 1
VOXELS = "DATA_CONFIG.DATA_PROCESSOR.2"


def advice_of(result):
    assert result.status == 1, result.output
    return result.output.rpartition("fix: ")[2]


def finishes(runner, *flags, **options):
    result = runner.train(*flags, **options)
    assert result.status == 0, result.output
    return runner.weights()["global_step"] == 12


@pytest.mark.parametrize("rate", [1e4, 100])
def test_a_lower_learning_rate(runner, rate):
    flags = "--set", "OPTIMIZATION.LR", rate
    advice = advice_of(runner.train(*flags))
    assert finishes(runner, *flags, *advice[advice.index("--set") :].split())
    assert max(value.abs().max() for key, value in runner.weights().items() if key.endswith("weight")) < 2


def test_an_earlier_checkpoint_for_one_that_had_diverged_unwatched(runner, clean_run):
    shutil.copytree(clean_run.output / "ckpt", runner.output / "ckpt", ignore=shutil.ignore_patterns("*_3.pth"))
    content = runner.checkpoint("checkpoint_epoch_2")
    content["model_state"]["dense_head.conv_cls.weight"] *= torch.inf
    torch.save(content, runner.output / "ckpt" / "checkpoint_epoch_2.pth")
    assert "an earlier one with --ckpt" in advice_of(runner.train(*IMPATIENT))
    assert finishes(runner, "--ckpt", runner.output / "ckpt" / "checkpoint_epoch_1.pth")


@pytest.mark.parametrize(
    ("fault", "found"), [({"kind": "nan"}, "backbone_2d.blocks.0"), ({"kind": "error", "message": "odd"}, "odd")]
)
def test_replay(runner, fault, found):
    plan = [fault | {"step": 2}]
    assert "pcdet replay" in advice_of(runner.train(*IMPATIENT, faults=plan))
    injected = Faults(plan, runner.folder)
    try:
        shown = pcdet("replay", runner.output, "--device", "cpu").output
    except RuntimeError as error:
        shown = str(error)
    finally:
        injected.remove()
    assert found in shown


@pytest.mark.parametrize("remedy", ["correct", "accept"])
def test_frames_that_spike(runner, kitti, clean_run, remedy):
    runner.data = kitti
    runner.train(faults=[{"kind": "sigterm", "step": 3}])
    scans = [kitti / "training" / "velodyne" / f"00000{frame}.bin" for frame in range(5)]
    originals = [scan.read_bytes() for scan in scans]
    for scan in scans:
        (np.fromfile(scan, np.float32).reshape(-1, 4) * np.float32([1, 1, 1, 1e6])).tofile(scan)
    advice = advice_of(runner.train(*IMPATIENT))
    assert "`pcdet check` names frames" in advice
    if remedy == "accept":
        assert finishes(runner, "--set", re.search(r"set (\S+) to null", advice)[1], "null")
        return
    assert sorted(runner.findings()["extreme_values"]) == [scan.stem for scan in scans]
    for scan, original in zip(scans, originals, strict=True):
        scan.write_bytes(original)
    assert finishes(runner)


@pytest.mark.parametrize(
    ("message", "words", "change"),
    [
        ("out of memory", "raise VOXEL_SIZE in x and y", (f"{VOXELS}.VOXEL_SIZE", "[1, 1, 0.16]")),
        ("out of memory", "narrow POINT_CLOUD_RANGE", ("DATA_CONFIG.POINT_CLOUD_RANGE", "[16, -8, -3, 32, 8, 1]")),
        ("exceed int32 range", "lower MAX_NUMBER_OF_VOXELS", (f"{VOXELS}.MAX_NUMBER_OF_VOXELS.train", 500)),
    ],
)
def test_smaller_scenes_in_the_same_folder(runner, message, words, change):
    runner.train(faults=[{"kind": "sigterm", "step": 1}])
    plan = [{"kind": "error", "message": message, "voxels_above": 1000}]
    assert words in advice_of(runner.train(*IMPATIENT, faults=plan))
    assert finishes(runner, *IMPATIENT, *change, faults=plan)


def test_mixed_precision_in_the_same_folder(runner):
    assert "--use_amp" in advice_of(runner.train(*IMPATIENT, faults=[{"kind": "oom", "step": 10}]))
    assert finishes(runner, "--use_amp")


def test_restoring_scans_that_have_vanished(runner, kitti, clean_run):
    runner.data = kitti
    scans = kitti / "training" / "velodyne"

    def vanish(model, inputs):
        if getattr(model, "global_step", None) == 5 and scans.exists():
            scans.rename(kitti / "away")

    with torch.nn.modules.module.register_module_forward_pre_hook(vanish):
        assert "restore them" in advice_of(runner.train())
    (kitti / "away").rename(scans)
    assert finishes(runner)
    assert same_tensors(runner.weights(), clean_run.weights())


def test_a_checkpoint_that_does_not_fit(runner, clean_run):
    shutil.copytree(clean_run.output, runner.output)
    last = runner.output / "ckpt" / "checkpoint_epoch_3.pth"
    other_model = "--set", "MODEL.BACKBONE_3D.OUT_CHANNELS", 4
    other_optimizer = "--set", "OPTIMIZATION.OPTIMIZER", "sgd"
    assert "in a new --output_dir and without --ckpt" in advice_of(runner.train(*other_model))
    assert "--pretrained_model" in advice_of(runner.train(*other_optimizer))
    runner.move_on("afresh")
    assert runner.train(*other_model, "--epochs", 1).status == 0
    runner.move_on("weights alone")
    assert "Loaded" in runner.train(*other_optimizer, "--epochs", 1, "--pretrained_model", last).output


def test_deleting_damaged_checkpoints(runner, clean_run):
    shutil.copytree(clean_run.output, runner.output)
    for path in (runner.output / "ckpt").iterdir():
        path.write_bytes(b"")
    shutil.rmtree(re.search(r"delete (.*) to start", advice_of(runner.train()))[1])
    assert finishes(runner)


def test_a_finished_run_says_that_it_trains_nothing_and_how_to_go_on(runner, kitti):
    runner.data = kitti
    runner.train("--epochs", 1)
    (kitti / "ImageSets" / "train.txt").write_text("\n".join(f"{frame:06}" for frame in range(10)))
    result = runner.train("--epochs", 1)
    assert result.status == 0
    assert "Nothing was trained" in result.output
    assert "frames: 8 -> 10" in result.output
    [command] = [line for line in result.output.splitlines() if line.startswith("  pcdet train")]
    tuned = pcdet(*shlex.split(command)[1:], "--no_supervisor")
    assert (tuned.status, "Loaded" in tuned.output, "10 simulated frames" in tuned.output) == (0, True, True)
    assert "Epoch 2/2" in runner.train("--epochs", 2).output
