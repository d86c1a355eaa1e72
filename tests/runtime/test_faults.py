import pytest
import torch

from pcdet.runtime.faults import classify
from pcdet.runtime.incident_log import IncidentLog
from pcdet.runtime.incidents import Action, Cause, Incident


@pytest.mark.parametrize(
    ("message", "cause"),
    [
        ("unsupported scalarType", Cause.UNKNOWN),
        ("N == input.dim(0) assert faild. error", Cause.BUG),
        ("cuda failed with error 2 out of memory. use CUDA_LAUNCH_BLOCKING=1", Cause.OUT_OF_MEMORY),
        ("cuda execution failed with error 2", Cause.OUT_OF_MEMORY),
        ("cuda failed with error 209", Cause.UNKNOWN),
        ("CUDA error: CUBLAS_STATUS_ALLOC_FAILED when calling cublasCreate", Cause.OUT_OF_MEMORY),
        ("your data exceed int32 range. this will be fixed in cumm + nvrtc", Cause.SIZE_LIMIT),
        ("CUDA error: device-side assert triggered", Cause.LOST_DEVICE),
        ("cuda execution failed with error 700", Cause.LOST_DEVICE),
    ],
)
def test_plain_runtime_errors_are_known_by_their_message(message, cause):
    assert classify(RuntimeError(message)) is cause


@pytest.mark.parametrize(
    ("mistake", "cause"),
    [
        (lambda: torch.empty(1 << 60, dtype=torch.uint8), Cause.OUT_OF_MEMORY),
        (lambda: torch.ones(2, 3) @ torch.ones(2, 3), Cause.BUG),
        (lambda: torch.ones(2) + torch.ones(3), Cause.BUG),
        (lambda: torch.nn.Conv2d(3, 3, 1)(torch.ones(1, 2, 4, 4)), Cause.BUG),
        (lambda: torch.ones(1).backward(), Cause.BUG),
        (lambda: torch.ones(2).scatter(0, torch.tensor([5]), 1), Cause.UNKNOWN),
    ],
)
def test_what_torch_really_raises(mistake, cause):
    with pytest.raises(RuntimeError) as caught:
        mistake()
    assert classify(caught.value) is cause


def test_the_log_outlives_a_line_that_was_cut_short(tmp_path):
    unreadable = Incident(Cause.UNREADABLE, Action.SET_ASIDE, ["a"])
    IncidentLog(tmp_path).record(unreadable)
    with (tmp_path / "incidents.jsonl").open("a") as file:
        file.write('{"cause": "non_fi')
    restarted = IncidentLog(tmp_path)
    for incident in (unreadable, Incident(Cause.BUG, Action.STOP)):
        restarted.record(incident)
    assert restarted.counts() == {("unreadable_file", "set_aside"): 1, ("bug", "stop"): 1}
