"""Each shipped model takes a step and detects on the simulated accelerator. Prints its host reads, and its budget."""

import json
from collections import Counter
from unittest import mock

import torch

from harness.accelerator import DEVICE, plugged_in, stalls
from harness.shrunk import SHIPPED, shrunk
from pcdet.inference.detection import detect
from pcdet.ops.boxes import NMS_SORTED
from pcdet.training import GuardedStep


def budget(model):
    """The loss and the gradients; each strided layer, sparse tensor, dynamic encoder and Hungarian matching."""
    kinds = Counter(type(module).__name__ for module in model.modules())
    layers = kinds["SparseConv2d"] + kinds["SparseConv3d"]
    encoders = kinds["DynPillarVFE"] + kinds["DynamicPillarVFESimple2D"]
    in_image = kinds["NoiseResistantBlock"]
    return 2 + in_image + layers + (layers > 0) + kinds["VoxelNeXtHead"] + encoders + kinds["TransFusionHead"]


reads = {}
for path in SHIPPED:
    model, make_batch = shrunk(path)
    batch = make_batch((100, 2), (50, 1))
    incidents = []
    with plugged_in():
        step = GuardedStep(model.to(DEVICE), torch.optim.SGD(model.parameters(), 1e-6), on_incident=incidents.append)
        stalls.clear()
        # The reference waits for the device, and the GPU kernel does not.
        with mock.patch.dict(NMS_SORTED.implementations, torch=NMS_SORTED.implementations["cuda"]):
            step(batch)
        reads[path.stem] = stalls.total(), budget(model)
        detect(model.eval(), batch, incidents.append)
    assert not incidents, (path, incidents)
print(json.dumps(reads))
