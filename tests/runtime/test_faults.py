import pytest
import torch

from pcdet.runtime.faults import classify
from pcdet.runtime.incident_log import IncidentLog
from pcdet.runtime.incidents import Action, Cause, Incident
from pcdet.sparse import SparseConvTensor, SubMConv3d

HINT = "\nCompile with `TORCH_USE_CUDA_DSA` to enable device-side assertions."
FLOAT = torch.ones(2, 2)
DOUBLE = FLOAT.double()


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
        (f"CUDA error: out of memory{HINT}", Cause.OUT_OF_MEMORY),
        (f"CUDA error: no kernel image is available for execution on the device{HINT}", Cause.BUG),
        (f"CUDA error: invalid configuration argument{HINT}", Cause.UNKNOWN),
        ("can't convert cuda:0 device type tensor to numpy. Use Tensor.cpu()", Cause.BUG),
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
        (lambda: torch.stack([torch.ones(()), torch.ones(2)]), Cause.BUG),
        (lambda: torch.ones(2).expand(3), Cause.BUG),
        (lambda: torch.ones(6).view(4, -1), Cause.BUG),
        (lambda: torch.nn.functional.binary_cross_entropy(FLOAT, torch.ones(3)), Cause.BUG),
        (lambda: torch.nn.functional.binary_cross_entropy_with_logits(FLOAT, torch.ones(3)), Cause.BUG),
        (lambda: FLOAT.sum(2), Cause.BUG),
        (lambda: FLOAT[0, 0, 0], Cause.BUG),
        (lambda: FLOAT[torch.ones(3, dtype=torch.bool)], Cause.BUG),
        (lambda: torch.ones(0).view(0, -1), Cause.UNKNOWN),  # an empty frame can cause it
        (lambda: torch.ones(1).backward(), Cause.BUG),
        (lambda: torch.ones(2).scatter(0, torch.tensor([5]), 1), Cause.UNKNOWN),
    ],
)
def test_what_torch_really_raises(mistake, cause):
    with pytest.raises((RuntimeError, ValueError, IndexError)) as caught:
        mistake()
    assert classify(caught.value) is cause


@pytest.mark.parametrize(
    "mistake",
    [
        lambda: FLOAT @ DOUBLE,
        lambda: FLOAT[0] @ DOUBLE[0],
        lambda: FLOAT @ DOUBLE[0],
        lambda: FLOAT[None] @ DOUBLE[None],
        lambda: torch.nn.Linear(2, 2)(DOUBLE),
        lambda: torch.nn.Conv2d(1, 1, 1)(DOUBLE[None]),
        lambda: torch.nn.Conv2d(1, 1, 1, bias=False)(DOUBLE[None]),
        lambda: torch.nn.BatchNorm1d(2)(DOUBLE),
        lambda: torch.nn.LayerNorm(2)(DOUBLE),
        lambda: torch.nn.Embedding(2, 2)(FLOAT),
        lambda: torch.nn.functional.binary_cross_entropy(FLOAT, DOUBLE),
        lambda: torch.nn.functional.cross_entropy(FLOAT, FLOAT[0]),
        lambda: torch.nn.functional.scaled_dot_product_attention(FLOAT, DOUBLE, DOUBLE),
        lambda: FLOAT.long().add_(FLOAT),
        lambda: FLOAT.long().mean(),
        lambda: FLOAT.long().softmax(0),
        lambda: FLOAT.clone().index_put_((torch.arange(2),), DOUBLE),
        lambda: FLOAT.clone().index_add_(0, torch.arange(2), DOUBLE),
        lambda: FLOAT.scatter(0, FLOAT.long(), DOUBLE),
        lambda: FLOAT.gather(0, FLOAT),
        lambda: FLOAT[FLOAT],
        lambda: FLOAT.lerp(DOUBLE, 0.5),
        lambda: FLOAT.masked_fill(FLOAT, 0),
        lambda: torch.where(FLOAT, FLOAT, FLOAT),
        lambda: FLOAT.clone().requires_grad_().numpy(),
        lambda: SubMConv3d(2, 2, 3)(SparseConvTensor(DOUBLE, torch.eye(2, 4).int(), [1, 1, 1], 2)),
    ],
)
def test_mixed_types_are_bugs_and_no_reason_to_skip_a_batch(mistake):
    with pytest.raises((RuntimeError, IndexError, TypeError, ValueError)) as caught:
        mistake()
    assert classify(caught.value) is Cause.BUG, caught.value


def test_the_log_outlives_a_line_that_was_cut_short(tmp_path):
    unreadable = Incident(Cause.UNREADABLE, Action.SET_ASIDE, ["a"])
    IncidentLog(tmp_path).record(unreadable)
    with (tmp_path / "incidents.jsonl").open("a") as file:
        file.write('{"cause": "non_fi')
    restarted = IncidentLog(tmp_path)
    for incident in (unreadable, Incident(Cause.BUG, Action.STOP)):
        restarted.record(incident)
    assert restarted.counts() == {("unreadable_file", "set_aside"): 1, ("bug", "stop"): 1}
