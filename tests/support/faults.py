"""Injects faults through torch's global module hooks. As a `--plugin`, it reads its plan from FAULT_PLAN.

A fault is a dict with a `kind` and conditions: `step` (committed so far), `frame`, `rank`, `voxels_above`,
`frames_above`, `evaluating`, and `times`, which is counted across processes. `backward` delays it until then.
"""

import ctypes
import json
import os
import signal
import time
from pathlib import Path

import torch
from torch.nn.modules.module import register_module_forward_hook, register_module_forward_pre_hook

from pcdet.models import Detector
from pcdet.sparse.mosaic import as_tensor


def _raise(error):
    raise error


EFFECTS = {
    "error": lambda fault: _raise(RuntimeError(fault["message"])),
    "oom": lambda fault: _raise(torch.OutOfMemoryError("CUDA out of memory")),
    "bug": lambda fault: _raise(TypeError("a bug in the model")),
    "segfault": lambda fault: ctypes.string_at(0),
    "kill": lambda fault: os.kill(os.getpid(), signal.SIGKILL),
    "exit": lambda fault: os._exit(1),
    "hang": lambda fault: time.sleep(3600),
    "sigterm": lambda fault: signal.raise_signal(signal.SIGTERM),
    "bad_index": lambda fault: torch.zeros(1).to(fault["device"]).scatter_(0, torch.tensor([9]).to(fault["device"]), 1),
    "sleep": lambda fault: time.sleep(fault["seconds"]),
}


class Faults:
    def __init__(self, plan, folder):
        self.plan, self.folder, self.armed, self.victim = plan, Path(folder), [], None
        self.hooks = [register_module_forward_pre_hook(self.arm), register_module_forward_hook(self.strike)]

    def remove(self):
        for hook in self.hooks:
            hook.remove()

    def arm(self, module, inputs):
        if isinstance(module, Detector):
            self.armed = [fault for number, fault in enumerate(self.plan) if self.is_due(number, module, inputs[0])]
            # In the middle, so that some layers have updated their statistics, or have gradients.
            self.victim = module.backbone_2d.blocks[0]

    def is_due(self, number, model, batch):
        fault, count = self.plan[number], self.folder / f"fault_{number}"
        due = (
            fault.get("evaluating", False) != model.training
            and fault.get("step", int(model.global_step)) == int(model.global_step)
            and fault.get("frame", batch["frame_id"][0]) in batch["frame_id"]
            and fault.get("rank") in (None, int(os.environ.get("RANK", 0)))
            and len(batch["voxel_coords"]) > fault.get("voxels_above", -1)
            and batch["batch_size"] > fault.get("frames_above", 0)
            and (count.stat().st_size if count.exists() else 0) < fault.get("times", float("inf"))
        )
        if due:
            with count.open("a") as file:
                file.write("x")
        return due

    def strike(self, module, inputs, output):
        if module is not self.victim:
            return None
        armed, self.armed = self.armed, []
        output = as_tensor(output) if any(fault["kind"] == "nan" for fault in armed) else output
        values = getattr(output, "rows", output)
        for fault in armed:
            if fault["kind"] == "nan" and fault.get("backward"):
                values.register_hook(lambda gradient: gradient * torch.nan)
            elif fault["kind"] == "nan":
                output = output * torch.nan
            elif fault.get("backward"):
                values.register_hook(lambda _, fault=fault: EFFECTS[fault["kind"]](fault))
            else:
                EFFECTS[fault["kind"]](fault)
        return output


if "FAULT_PLAN" in os.environ:
    Faults(json.loads(os.environ["FAULT_PLAN"]), os.environ["FAULT_FOLDER"])
