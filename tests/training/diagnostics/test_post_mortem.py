"""Who is blamed for a death, from the notes that the ranks leave."""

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


def die(folder, notes, restarted=True):
    for rank, note in enumerate(notes):
        with Heartbeat(folder, rank, None) as heartbeat:
            heartbeat.working_on(replace(note, frames=note.frames or [f"of rank {rank}"]))
    return post_mortem(folder, restarted, IncidentLog(folder))


def recorded(folder):
    path = folder / "incidents.jsonl"
    return parse_lines(path.read_bytes()) if path.exists() else []


@pytest.mark.parametrize(
    ("notes", "blamed"),
    [
        ([WAITING, BUSY, CUT_OFF], ["of rank 1"]),
        ([CUT_OFF, CUT_OFF, WAITING], ["of rank 2"]),  # killed in a collective, as with --sync_bn
        ([FINISHED, BUSY], ["of rank 1"]),
        ([WAITING, WAITING], []),
        ([CUT_OFF, CUT_OFF], []),
    ],
)
def test_only_the_culprits_frames_are_set_aside_and_only_the_second_time(tmp_path, notes, blamed):
    assert die(tmp_path, notes).training == {}
    quarantine = die(tmp_path, notes)
    assert list(quarantine.training) == blamed
    assert (7 in quarantine.unexplained_steps) == (not blamed)
    assert len(recorded(tmp_path)) == 2


@pytest.mark.parametrize(
    ("notes", "restarted"),
    [
        ([FINISHED], True),  # requeued after SIGTERM
        ([FINISHED, WAITING], True),
        ([DIAGNOSED, CUT_OFF], True),
        ([DIAGNOSED, BUSY], False),
        ([Progress(preparing=True)], False),
    ],
)
def test_an_orderly_end_is_no_death(tmp_path, notes, restarted):
    die(tmp_path, notes, restarted)
    assert recorded(tmp_path) == []


def test_the_notes_of_ranks_that_are_gone_are_read_once(tmp_path):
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
