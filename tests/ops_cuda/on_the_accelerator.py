"""Trains, resumes and evaluates on the simulated accelerator: python -m ... DATA FOLDER BACKEND."""

import json
import sys
from pathlib import Path
from unittest import mock

import pytest
import torch

from harness.accelerator import DEVICE, launches, plugged_in, stalls
from harness.runs import FEW_VOXELS, Runner
from pcdet.ops.transfers import download, upload
from pcdet.training import GuardedStep


def check_the_accelerator_itself():
    x = torch.arange(4.0).to(DEVICE)
    for read in (x.cpu, x.tolist, x.unique, x.sum().item, x.nonzero, lambda: x[x > 1], lambda: bool(x[0])):
        stalls.clear()
        read()
        assert stalls.total() == 1, (read, stalls)
    uploads = (
        lambda: torch.ones(2).to(DEVICE),
        lambda: torch.tensor([1], device=DEVICE),
        lambda: x.new_tensor([1]),
        lambda: x.copy_(torch.ones(4)),
        lambda: x[torch.tensor([0, 1])],
    )
    for blocking_upload in uploads:
        stalls.clear()
        blocking_upload()
        assert stalls.total() == 1, (uploads.index(blocking_upload), stalls)
    stalls.clear()
    upload(torch.ones(2), DEVICE)
    assert not stalls

    values = [torch.tensor(True), torch.arange(6.0).view(2, 3).T, torch.zeros(0, 7), torch.arange(3)]
    torch.testing.assert_close(download([upload(tensor, DEVICE) for tensor in values]), values)
    assert stalls.total() == 1
    with pytest.raises(RuntimeError, match="same device"):
        x + torch.ones(4)
    with pytest.raises((RuntimeError, TypeError)):
        x.numpy()


def main(data, folder, backend):
    steps = []
    step = GuardedStep.__call__

    def counted(*arguments):
        stalls.clear()
        result = step(*arguments)
        steps.append(dict(stalls))
        return result

    runner = Runner(Path(data), Path(folder))
    flags = *FEW_VOXELS, "RUNTIME.BACKEND", backend, "--device", DEVICE, "--workers", 0
    with plugged_in(), mock.patch.object(GuardedStep, "__call__", counted):
        check_the_accelerator_itself()
        first = runner.train(*flags, "--epochs", 1)
        resumed = runner.train(*flags, "--epochs", 2, validate=True)
    assert (first.status, resumed.status, runner.incidents()) == (0, 0, []), first.output + resumed.output
    print(json.dumps({"steps": steps, "launches": launches, "output": first.output + resumed.output}))


if __name__ == "__main__":
    main(*sys.argv[1:])
