"""Each shipped model takes a step and detects on the simulated accelerator. Prints its step's host reads."""

import json

import torch

from pcdet.inference.detection import detect
from pcdet.training import GuardedStep
from tests.ops_cuda.accelerator import DEVICE, host_reads, plugged_in
from tests.support.shrunk import SHIPPED, shrunk

reads = {}
for path in SHIPPED:
    model, make_batch = shrunk(path)
    batch, incidents = make_batch((100, 2), (50, 1)), []
    with plugged_in():
        step = GuardedStep(model.to(DEVICE), torch.optim.SGD(model.parameters(), 1e-6), on_incident=incidents.append)
        host_reads.clear()
        step(batch)
        reads[path.stem] = host_reads.total()
        detect(model.eval(), batch, incidents.append)
    assert not incidents, (path, incidents)
print(json.dumps(reads))
