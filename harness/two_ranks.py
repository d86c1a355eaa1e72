"""Run under torchrun: each fault strikes one rank, and both must end with what one process would compute."""

import copy
import weakref

import pytest
import torch
from torch import nn

from pcdet.runtime.ranks import Placement
from pcdet.training import GuardedStep, GuardSettings, TrainingStopped
from pcdet.training.sync_norm import synchronise_batch_norm

DATA = torch.randn(5, 3, generator=torch.Generator().manual_seed(0))
SHARES = [[0, 1], [2, 3, 4]]
# What rank 1 meets, and the rows that are then trained on.
CASES = {
    "nothing": range(5),
    "memory": range(5),
    "unknown": range(2),
    "loss": range(2),
    "gradient": range(2),
    "no frames": range(2),
}


def loss_fn(model, batch):
    fault = batch.get("fault")
    loss = model(batch["x"]).square().mean()
    if fault == "unknown":
        raise RuntimeError("unknown")
    if fault == "memory" and batch["batch_size"] > 1:
        raise RuntimeError("out of memory")
    if fault == "bug":
        raise TypeError("a bug")
    if fault == "gradient":
        loss.register_hook(lambda gradient: gradient * torch.inf)
    if fault == "loss":
        return loss * torch.nan
    return loss


def make_model(norm):
    return nn.Sequential(nn.Linear(3, 4), nn.BatchNorm1d(4), nn.Linear(4, 1)).train(norm != "frozen")


def check(ranks, fault, rows, norm):
    """`norm` says whether BatchNorm is `frozen`, has `local` statistics, or is `synchronised`."""
    torch.manual_seed(ranks.rank)  # the step makes them equal
    model = make_model(norm)
    if norm == "synchronised":
        synchronise_batch_norm(model)
    settings = GuardSettings(max_skipped_share=1)
    step = GuardedStep(
        model,
        torch.optim.SGD(model.parameters(), 0.1),
        settings,
        loss_fn=loss_fn,
        wants_to_stop=lambda: ranks.rank == 1,
    )
    alone = make_model(norm)
    alone.load_state_dict(model.state_dict())
    share = DATA[SHARES[ranks.rank]]
    batch = {"batch_size": len(share), "x": share, "fault": fault if ranks.rank else None}
    result = step(None if batch["fault"] == "no frames" else batch)
    assert (result.frames, result.stop_requested) == (len(rows), True), (fault, norm, result)
    torch.testing.assert_close(*ranks.gather(model.state_dict()), atol=0, rtol=0)
    if rows:
        alone.zero_grad()
        loss_fn(alone, {"x": DATA[list(rows)]}).backward()
        torch.optim.SGD(alone.parameters(), 0.1).step()
    if norm != "local" or len(rows) == 2:
        torch.testing.assert_close(model.state_dict(), alone.state_dict())
    return step, batch


def check_spike(ranks):
    """Rank 1's spike costs its own frames alone, and both ranks remember the same levels."""
    step, batch = check(ranks, "nothing", range(5), "local")
    for _ in range(3):
        step(batch)
    result = step(batch | {"x": batch["x"] * (1e4 if ranks.rank else 1)})
    assert (result.frames, [incident.cause.value for incident in result.incidents]) == (2, ["spike"] * ranks.rank)
    assert step._model[1].running_var.max() < 10
    first, second = ranks.gather((step.state_dict(), step.last_summary))
    assert first == second


def check_calling_off(ranks):
    step, batch = check(ranks, "nothing", range(5), "local")
    before = copy.deepcopy(step._model.state_dict())
    result = step.call_off() if ranks.rank else step(batch)
    assert (result.committed, step.last_summary.called_off) == (False, True)
    torch.testing.assert_close(step._model.state_dict(), before, atol=0, rtol=0)


with Placement.find("pytorch", None, 0).join(torch.device("cpu")) as ranks:
    group = weakref.ref(torch.distributed.group.WORLD)
    for fault, rows in CASES.items():
        check(ranks, fault, rows, "frozen")
        if fault != "memory":  # one row is too few for this plain BatchNorm
            step, batch = check(ranks, fault, rows, "local")
    for fault, rows in {"nothing": range(5), "loss": (), "no frames": ()}.items():
        check(ranks, fault, rows, "synchronised")
    with pytest.raises(TypeError if ranks.rank else TrainingStopped, match="a bug"):
        step(batch | {"fault": "bug" if ranks.rank else None})
    check_spike(ranks)
    check_calling_off(ranks)
assert group() is None
print("all checks passed")
