"""No checkpoint counts a step that was not trained, and the same command always goes on."""

import shutil

import pytest
import torch

from harness.runs import same_tensors


def interrupt_at(step):
    return [{"kind": "sigterm", "step": step}]


@pytest.mark.parametrize("saving", [(), ("--ckpt_save_time_interval", 0)], ids=["epochs", "timed"])
@pytest.mark.parametrize("allowed", [6, 10], ids=["stopped", "ran to the end"])
def test_skips_across_saves_are_trained_once_the_cause_is_fixed(runner, clean_run, saving, allowed):
    flags = *saving, "--set", "OPTIMIZATION.GUARD.MAX_SKIPS_IN_A_ROW", allowed
    result = runner.train(*flags, faults=[{"kind": "nan", "step": 3}])
    assert result.status == (allowed == 6)
    assert allowed == 6 or "The last 9 steps were skipped" in result.output
    assert "step 3 of 12" in runner.train(*flags).output
    for epoch in (1, 2, 3):
        assert same_tensors(*(run.weights(f"checkpoint_epoch_{epoch}") for run in (runner, clean_run)))


def test_a_signal_during_skips_loses_none_of_them(runner, clean_run):
    result = runner.train(faults=[{"kind": "nan", "step": 3}, *interrupt_at(3)])
    assert "Stopped after 4 of 12 steps. The same command goes on from step 3." in result.output
    runner.train()
    assert same_tensors(runner.weights(), clean_run.weights())


def test_an_epoch_that_ends_in_one_skip_has_its_checkpoint_with_its_own_weights(runner):
    runner.train(faults=[{"kind": "nan", "step": 3, "times": 1}])
    first = runner.checkpoint("checkpoint_epoch_1")
    assert (first["epoch"], first["it"], first["model_state"]["global_step"]) == (1, 4, 3)


def test_a_run_that_never_trained_never_succeeds(runner, clean_run):
    flags = "--pretrained_model", clean_run.output / "ckpt" / "checkpoint_epoch_3.pth", "--epochs", 2
    assert [runner.train(*flags, faults=[{"kind": "nan"}], validate=True).status for _ in range(3)] == [1, 1, 1]
    assert not list(runner.output.glob("ckpt/*"))


def test_a_checkpoint_without_the_newer_entries_resumes_with_the_same_bits(runner, clean_run):
    content = clean_run.checkpoint("checkpoint_epoch_1")
    for key in ("trained_steps", "passed_over", "divergence_state", "branched_from_sha256"):
        del content[key]
    del content["guard_state"]["spikes"]
    (runner.output / "ckpt").mkdir(parents=True)
    torch.save(content, runner.output / "ckpt" / "checkpoint_epoch_1.pth")
    assert "step 4 of 12" in runner.train().output
    assert same_tensors(runner.weights(), clean_run.weights())


def test_the_same_command_with_ckpt_goes_on_and_any_other_file_rewinds(runner, clean_run, monkeypatch):
    start = runner.folder / "start.pth"
    shutil.copy(clean_run.output / "ckpt" / "checkpoint_epoch_1.pth", start)
    runner.train("--ckpt", start, faults=interrupt_at(5))
    assert "step 6 of 12" in runner.train(faults=interrupt_at(6)).output  # without the flag in between
    monkeypatch.chdir(runner.folder)
    assert "step 7 of 12" in runner.train("--ckpt", "start.pth").output
    assert same_tensors(runner.weights(), clean_run.weights())
    shutil.copy(clean_run.output / "ckpt" / "checkpoint_epoch_2.pth", start)  # the same name, but another file
    assert "step 8 of 12" in runner.train("--ckpt", start).output


def test_a_run_goes_on_when_its_ckpt_was_one_of_its_own_that_has_been_rotated_out(runner, clean_run):
    runner.train(faults=interrupt_at(4))
    flags = "--ckpt", runner.output / "ckpt" / "checkpoint_epoch_1.pth", "--max_ckpt_save_num", 1
    runner.train(*flags, faults=interrupt_at(8))
    assert not flags[1].exists()
    assert "step 9 of 12" in runner.train(*flags).output
    assert same_tensors(runner.weights(), clean_run.weights())


def test_the_closing_lines_name_the_final_and_the_best_checkpoint(clean_run):
    [log] = clean_run.output.glob("train_*.log")
    final, best, incidents = log.read_text().splitlines()[-3:]
    assert final.endswith("checkpoint_epoch_3.pth")
    assert best.endswith("best.pth")
    assert incidents.endswith("Incidents: none")
