import pytest

from harness.runs import same_tensors
from pcdet.training.guard.divergence import DivergenceWatch
from pcdet.training.step_schedule import StepSchedule

LONGER = "--epochs", 7  # 28 steps
BLOW_UP = {"kind": "grow", "factor": 30}  # enough for spikes, and too little to count without them


def watch_over(weights, losses):
    """200 steps, so that a state proves itself in 10. A loss of None is a skipped step."""
    watch = DivergenceWatch(StepSchedule(2, 100, 1))
    for step, (weight, loss) in enumerate(zip(weights, losses, strict=True)):
        watch.observe(step, [1.0, weight], loss)
    return watch


def largest_weight(weights):
    return max(value.abs().max() for key, value in weights.items() if key.endswith("weight"))


@pytest.mark.parametrize(
    ("weights", "losses", "has_diverged"),
    [
        ([1] * 50, [2] * 40 + [None] * 10, False),
        ([1 + step / 5 for step in range(100)], [2] * 90 + [None] * 10, False),  # ordinary learning
        ([1] * 50, [2] * 39 + [1e6] + [None] * 10, False),  # one bad batch
        ([1] * 50, [1e-4] * 30 + [1] * 10 + [None] * 10, False),  # frames without objects, then with
        ([1] * 40 + [9] * 2, [2] * 40 + [None] * 2, False),
        ([1] * 40 + [9] * 3, [2] * 40 + [None] * 3, True),
        ([1] * 43, [2] * 35 + [20] * 5 + [None] * 3, True),
        ([1] * 40, [2] * 35 + [2000] * 5, True),
        ([1.1**step for step in range(60)], [2] * 60, True),  # too slowly for any one step to show it
        ([1] * 100, [1.1**step for step in range(100)], True),
        ([1] * 40 + [float("nan")], [2] * 40 + [None], True),
    ],
)
def test_what_counts_as_divergence(weights, losses, has_diverged):
    assert watch_over(weights, losses).has_diverged == has_diverged


def test_a_state_is_healthy_only_once_the_steps_after_it_were():
    watch = watch_over([1] * 38 + [9] * 5, [2] * 40 + [None] * 3)
    assert (watch.healthy_step, watch.suspect_steps()) == (20, range(20, 39))
    with_another_batch_size = DivergenceWatch(StepSchedule(2, 100, 2))
    with_another_batch_size.load_state_dict(watch.state_dict())
    assert (with_another_batch_size.healthy_step, with_another_batch_size.has_grown) == (10, True)


def test_a_run_goes_back_and_past_the_batches_on_record_whenever_it_was_saved_or_stopped(runner):
    plan = [BLOW_UP | {"step": 17, "times": 1}]
    result = runner.train(*LONGER, faults=plan)
    assert result.status == 0, result.output
    [incident] = [incident for incident in runner.incidents() if incident["cause"] == "diverged"]
    assert (incident["action"], len(incident["frames"])) == ("roll_back", 16)
    assert "past steps 10 to 17" in incident["detail"]
    expected = runner.weights("checkpoint_epoch_7")
    assert (expected["global_step"], largest_weight(expected) < 2) == (20, True)
    assert not list(runner.output.glob(".run/*.pth"))

    runner.move_on("disturbed")
    plan += [{"kind": "sigterm", "step": 15, "times": 1}, {"kind": "sigterm", "step": 18, "times": 1}]
    flags = *LONGER, "--ckpt_save_time_interval", 0, "--max_ckpt_save_num", 1
    assert [runner.train(*flags, faults=plan).status for _ in range(3)] == [143, 143, 0]
    assert same_tensors(runner.weights("checkpoint_epoch_7"), expected)


def test_after_a_second_divergence_the_next_start_begins_from_healthy_weights(runner, clean_run):
    result = runner.train(faults=[BLOW_UP | {"step": 2}])
    assert (result.status, "diverged again" in result.output) == (1, True), result.output
    assert [action for cause, action in runner.actions() if cause == "diverged"] == ["roll_back", "stop"]
    assert runner.train().status == 0
    assert same_tensors(runner.weights(), clean_run.weights())


@pytest.mark.parametrize(("step", "factor", "skips_in_a_row"), [(10, 30, 10), (10, 30, 0), (11, 1e3, 10)])
def test_no_run_ends_on_diverged_weights(runner, step, factor, skips_in_a_row):
    flags = (
        "--set",
        "OPTIMIZATION.GUARD.MAX_SKIPS_IN_A_ROW",
        skips_in_a_row,
        "OPTIMIZATION.GUARD.MAX_SKIPPED_SHARE",
        0.5,
    )
    result = runner.train(*flags, faults=[{"kind": "grow", "factor": factor, "step": step, "times": 1}])
    assert (result.status, runner.actions()[-1]) == (0, ("diverged", "roll_back")), result.output
    assert all(largest_weight(runner.weights(path.stem)) < 2 for path in runner.output.glob("ckpt/*.pth"))
