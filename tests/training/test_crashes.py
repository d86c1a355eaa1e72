"""The five crashes that pcdet exists to end, each through the real trainer."""

import sys

import pytest

from harness.runs import SUPPORT, same_tensors
from pcdet.sparse import SparseTensorError

PLUGIN = "--plugin", SUPPORT / "components.py"
FIVE_STAGES = "--set", "MODEL.BACKBONE_3D.NAME", "FiveStages", "MODEL.MAP_TO_BEV", "null"


def test_a_saved_tensor_is_lost_in_backward(runner, clean_run):
    lost = {"kind": "error", "message": "unsupported scalarType", "backward": True}
    assert runner.train(faults=[lost | {"step": 5, "times": 1}]).status == 0
    assert runner.actions() == [("unknown", "retry")]
    assert same_tensors(runner.weights(), clean_run.weights())


def test_b_the_encoder_trains_unchanged(runner):
    assert runner.train(*PLUGIN, *FIVE_STAGES, "--epochs", 2, "--batch_size", 4).status == 0
    assert runner.incidents() == []
    first = runner.weights("checkpoint_epoch_1")
    second = runner.weights("checkpoint_epoch_2")
    assert not any(first[key].equal(second[key]) for key in first if key.endswith("weight"))


def test_b_rows_that_do_not_match_stop_the_run_at_once(runner):
    with pytest.raises(SparseTensorError, match=r"\d+ rows of features, but \d+ rows of coordinates"):
        runner.train(*PLUGIN, *FIVE_STAGES, "MODEL.BACKBONE_3D.LOSE_A_ROW", "true")
    assert runner.actions() == [("bug", "stop")]


def test_c_memory_runs_out_at_batch_size_1_with_a_plain_error(runner):
    fault = {"kind": "error", "message": "cuda failed with error 2 out of memory", "voxels_above": 1000}
    assert runner.train("--batch_size", 1, "--epochs", 1, faults=[fault]).status == 0
    assert runner.actions()[:3] == [("out_of_memory", action) for action in ("retry", "recompute", "thin")]
    assert runner.weights("checkpoint_epoch_1")["global_step"] == 8


@pytest.mark.skipif(sys.platform != "linux", reason="limits the address space")
@pytest.mark.long
def test_c_a_real_allocation_fails(runner):
    result = runner.run(*PLUGIN, "--batch_size", 4, "--epochs", 2, "--set", "MODEL.VFE.NAME", "Hungry")
    assert result.status == 0, result.output
    assert runner.actions()[:2] == [("out_of_memory", "retry"), ("out_of_memory", "split")]
    assert "allocate memory" in runner.incidents()[0]["detail"]
    assert runner.weights("checkpoint_epoch_2")["global_step"] == 4


def test_d_a_size_limit_splits_the_batch(runner):
    fault = {"kind": "error", "message": "your data exceed int32 range", "backward": True, "frames_above": 1}
    assert runner.train(faults=[fault]).status == 0
    assert runner.actions()[0] == ("size_limit", "split")
    assert runner.weights()["global_step"] == 12


@pytest.mark.long
def test_d_a_matrix_above_2_to_the_31_bytes(runner):
    result = runner.train(*PLUGIN, "--batch_size", 8, "--epochs", 1, "--set", "MODEL.PFE.NAME", "Huge")
    assert (result.status, runner.incidents()) == (0, [])
    assert "2,740,015,104 bytes" in result.output
    assert result.output.count("checked the last row") == 3


def test_e_a_nan_never_reaches_backward(runner):
    never = {"kind": "bug", "backward": True, "step": 3, "times": 1}
    assert runner.train(faults=[never, {"kind": "nan", "step": 3, "times": 1}]).status == 0
    assert runner.actions() == [("non_finite", "skip")]
    assert all(tensor.isfinite().all() for tensor in runner.weights().values())


def test_e_a_device_side_assert_restarts_and_then_sets_the_batch_aside(runner):
    fault = {
        "kind": "error",
        "message": "CUDA error: device-side assert triggered",
        "backward": True,
        "frame": "000003",
    }
    results = runner.supervise(faults=[fault])
    assert [result.status for result in results] == [75, 75, 0], results[-1].output
    deaths = [incident for incident in runner.incidents() if incident["cause"] == "process_death"]
    assert [(death["action"], "000003" in death["frames"]) for death in deaths] == [
        ("restart", True),
        ("set_aside", True),
    ]
    assert "device-side assert" in deaths[0]["detail"]
    assert runner.checkpoint()["it"] == 12
