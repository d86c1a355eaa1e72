"""A config's model takes a step and detects on the simulated accelerator. Prints its stalls and their budgets."""

import json
import sys
from collections import Counter
from pathlib import Path
from unittest import mock

import torch

from harness.accelerator import DEVICE, plugged_in, stalls
from harness.shrunk import shrunk
from pcdet.inference.detection import detect
from pcdet.models.memory_format import place_model
from pcdet.ops.boxes import NMS_SORTED
from pcdet.training import GuardedStep, GuardSettings

DYNAMIC = ("DynPillarVFE", "DynamicPillarVFESimple2D", "DynMeanVFE", "DynamicVoxelVFE", "PartA2FCHead")


def features_budget(model):
    """Each strided level, sparse tensor and dynamic encoder."""
    kinds = Counter(type(module).__name__ for module in model.modules())
    levels = strided_layers(model)
    if kinds["SparseCenterHead"]:  # all its branches share the sites that they add
        levels -= max(0, strided_layers(model.dense_head) - 1)
    if kinds["HEDNet"]:  # its later blocks find the first one's levels, and the stem finds two of its first block's
        levels -= strided_layers(model.backbone_3d.sed_layers[1:]) + 2
    tensors = (levels > 0) + kinds["VoxelNeXtHead"] + 2 * kinds["SparseHEDNet"] + kinds["PartA2FCHead"]
    if kinds["DSVT"]:
        levels += len(model.backbone_3d.settings.d_model)
    encoders = sum(kinds[name] for name in DYNAMIC) + ((model.settings.pfe or {}).get("SAMPLE_METHOD") == "SPC")
    tensors += 3 * kinds["GatedScale"] - kinds["GatedVoxelFuser"]  # the first scale has no finer one to add
    encoders += 2 * kinds["GatedScale"]  # its camera voxels, and their matching with the LiDAR's
    return kinds["NoiseResistantBlock"] + levels + tensors + encoders


def strided_layers(module):
    return sum(type(layer).__name__ in ("SparseConv2d", "SparseConv3d") for layer in module.modules())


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
        (model.dense_head or model).mirrors = ()  # each mirror image is a batch of its own
        detection = count_stalls(detect, model.eval(), batch, incidents.append)
    assert not incidents, (path, incidents)
    return {
        "step": (whole, forward + loss + gradients),
        "split step": (split, 2 * (forward + loss) + gradients),
        "detection": (detection, forward + selection_and_download),
    }


print(json.dumps(measure(Path(sys.argv[1]))))
