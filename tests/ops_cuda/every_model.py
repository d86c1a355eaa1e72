"""Each kind of model takes a step and detects on the simulated accelerator. Prints its stalls and their budgets."""

import json
from collections import Counter
from unittest import mock

import torch

from harness.accelerator import DEVICE, plugged_in, stalls
from harness.shrunk import KINDS, name_of, shrunk
from pcdet.inference.detection import detect
from pcdet.models.memory_format import place_model
from pcdet.ops.boxes import NMS_SORTED
from pcdet.training import GuardedStep, GuardSettings


def features_budget(model):
    """Each strided layer, sparse tensor and dynamic encoder."""
    kinds = Counter(type(module).__name__ for module in model.modules())
    layers = kinds["SparseConv2d"] + kinds["SparseConv3d"]
    encoders = kinds["DynPillarVFE"] + kinds["DynamicPillarVFESimple2D"]
    in_image = kinds["NoiseResistantBlock"]
    return in_image + layers + (layers > 0) + kinds["VoxelNeXtHead"] + encoders


def count_stalls(function, *arguments):
    stalls.clear()
    function(*arguments)
    return stalls.total()


def measure(path):
    """The stalls and their budget: of a step, of a step in two micro-batches, and of a batch's detections."""
    model, make_batch = shrunk(path, nms_candidates=8)  # Triton's interpreter is slow
    batch = make_batch((100, 2), (50, 1))
    forward = features_budget(model)
    loss = 1 + (type(model.dense_head).__name__ == "TransFusionHead")  # and the Hungarian matching
    gradients = 1
    selection_and_download = 2
    incidents = []

    def guard(settings):
        return GuardedStep(model, torch.optim.SGD(model.parameters(), 1e-6), settings, on_incident=incidents.append)

    # The reference waits for the device, and the GPU kernel does not.
    with plugged_in(), mock.patch.dict(NMS_SORTED.implementations, torch=NMS_SORTED.implementations["cuda"]):
        place_model(model, DEVICE)
        whole = count_stalls(guard(None), batch)
        split = count_stalls(guard(GuardSettings(frames_per_pass=1)), batch)
        model.dense_head.mirrors = ()  # each mirror image is a batch of its own
        detection = count_stalls(detect, model.eval(), batch, incidents.append)
    assert not incidents, (path, incidents)
    return {
        "step": (whole, forward + loss + gradients),
        "split step": (split, 2 * (forward + loss) + gradients),
        "detection": (detection, forward + selection_and_download),
    }


print(json.dumps({name_of(path): measure(path) for path in KINDS}))
