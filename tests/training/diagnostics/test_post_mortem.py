"""Who is blamed for a death, from the heartbeats that the ranks leave."""

import json
from dataclasses import replace

import pytest

from pcdet.runtime.incident_log import IncidentLog, parse_lines
from pcdet.training.diagnostics.heartbeat import Heartbeat, Progress
from pcdet.training.diagnostics.post_mortem import post_mortem

BUSY = Progress(step=7)
WAITING = Progress(step=7, waiting=True)
CUT_OFF = Progress(step=7, waiting=True, lost_contact=True, fatal_error="lost contact")
FINISHED = Progress(signed_off=True)
DIAGNOSED = Progress(signed_off=True, fatal_error="a bug")


def die(folder, heartbeats, restarted=True):
    for rank, progress in enumerate(heartbeats):
        with Heartbeat(folder, rank, None) as heartbeat:
            heartbeat.working_on(replace(progress, frames=progress.frames or [f"of rank {rank}"]))
    return post_mortem(folder, restarted, IncidentLog(folder))


def recorded(folder):
    path = folder / "incidents.jsonl"
    return parse_lines(path.read_bytes()) if path.exists() else []


@pytest.mark.parametrize(
    ("heartbeats", "blamed"),
    [
        ([WAITING, BUSY, CUT_OFF], ["of rank 1"]),
        ([CUT_OFF, CUT_OFF, WAITING], ["of rank 2"]),  # killed in a collective, as with --sync_bn
        ([FINISHED, BUSY], ["of rank 1"]),
        ([WAITING, WAITING], []),
        ([CUT_OFF, CUT_OFF], []),
    ],
)
def test_only_the_culprits_frames_are_set_aside_and_only_the_second_time(tmp_path, heartbeats, blamed):
    assert die(tmp_path, heartbeats).training == {}
    quarantine = die(tmp_path, heartbeats)
    assert list(quarantine.training) == blamed
    assert (7 in quarantine.unexplained_steps) == (not blamed)
    assert len(recorded(tmp_path)) == 2


@pytest.mark.parametrize(
    ("heartbeats", "restarted"),
    [
        ([FINISHED], True),  # requeued after SIGTERM
        ([FINISHED, WAITING], True),
        ([DIAGNOSED, CUT_OFF], True),
        ([DIAGNOSED, BUSY], False),
        ([Progress(preparing=True)], False),
    ],
)
def test_an_orderly_end_is_no_death(tmp_path, heartbeats, restarted):
    die(tmp_path, heartbeats, restarted)
    assert recorded(tmp_path) == []


def test_the_heartbeats_of_ranks_that_are_gone_are_read_once(tmp_path):
    die(tmp_path, [WAITING, BUSY])
    die(tmp_path, [FINISHED])
    assert [incident["rank"] for incident in recorded(tmp_path)] == [1]


def test_a_validation_whose_batches_all_kill_is_given_up(tmp_path):
    for frame in "aabbcc":
        quarantine = die(tmp_path, [Progress(step=7, frames=[frame], evaluating=True)])
    assert (quarantine.evaluation, quarantine.validations) == (["a", "b"], [7])


def test_kernels_stay_left_out_until_a_run_ends_in_good_order(tmp_path):
    for kernel in ("cuda.a", "cuda.b"):
        quarantine = die(tmp_path, [replace(BUSY, kernel=kernel, fatal_error="illegal")], restarted=False)
    assert (quarantine.kernels, quarantine.deaths) == (["cuda.a", "cuda.b"], {})
    assert die(tmp_path, [FINISHED], restarted=False).kernels == []


def leave_as_an_earlier_version_would(folder, rank, **fields):
    """With the keys of release 0.1.0, and the tail of a longer record behind them."""
    record = {"step": 7, "epoch": 1, "positions": [6], "frames": [f"of rank {rank}"], "voxels": 90}
    record |= {"evaluating": False, "waiting": False, "last_words": ""}
    (folder / f"rank_{rank}.json").write_text(json.dumps(record | fields) + '\nwords": ""}\n')
    (folder / f"rank_{rank}.stack").write_text("")


@pytest.mark.parametrize(
    "later_fields", [{}, {"preparing": False, "kernel": "", "lost_contact": False, "signed_off": False}]
)
def test_the_state_folder_of_an_earlier_version_is_read(tmp_path, later_fields):
    leave_as_an_earlier_version_would(tmp_path, 0, waiting=True, last_words="lost contact", **later_fields)
    leave_as_an_earlier_version_would(tmp_path, 1, last_words="device-side assert", **later_fields)
    (tmp_path / "rank_2.json").write_text("")  # which is how that release signs off
    (tmp_path / "quarantine.json").write_text('{"deaths": {"1 7": 1}, "training": {"older": 2}, "evaluation": ["a"]}')

    quarantine = post_mortem(tmp_path, restarted=True, incidents=IncidentLog(tmp_path))

    [incident] = recorded(tmp_path)
    assert (incident["rank"], incident["step"], incident["positions"]) == (1, 7, [6])
    assert (incident["action"], incident["detail"]) == ("set_aside", "device-side assert")
    assert (quarantine.training, quarantine.evaluation) == ({"of rank 1": 7, "older": 2}, ["a"])


def test_a_fatal_error_is_stored_under_the_releases_key(tmp_path):
    with Heartbeat(tmp_path, 0, None) as heartbeat:
        heartbeat.dying("device-side assert", lost_contact=False)
    first_line = (tmp_path / "rank_0.json").read_text().splitlines()[0]
    assert json.loads(first_line)["last_words"] == "device-side assert"
