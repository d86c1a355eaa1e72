"""Injects faults through torch's global module hooks. As a `--plugin`, it reads its plan from FAULT_PLAN.

A fault is a dict with a `kind` and conditions: `step` (committed so far), `frame`, `rank`, `voxels_above`,
`frames_above`, `evaluating`, and `times`, which is counted across processes. `backward` delays it until then.
The kinds are those of `EFFECTS`, and `nan`, `spike` and `grow`, which scale activations, gradients or weights.
"""

import ctypes
import json
import multiprocessing
import os
import signal
import time
from pathlib import Path

import torch
from torch.nn.modules.module import register_module_forward_hook, register_module_forward_pre_hook

from pcdet.models import Detector
from pcdet.models.layers.deduplicated_map import as_tensor


def _raise(error):
    raise error


def limit_file_size(size):
    """The kernel then refuses to let any file grow past `size`, much as on a full disk. None lifts the limit."""
    import resource  # not on Windows

    _, hard = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (hard if size is None else size, hard))


def _stall_a_worker(fault):
    os.kill(multiprocessing.active_children()[0].pid, signal.SIGSTOP)


def _fail_in_the_reduction(fault):
    """As under NCCL, where a kernel's error surfaces only once its rank waits for the others."""
    torch.distributed.all_reduce = lambda tensor: _raise(RuntimeError(fault["message"]))


FACTORS = {"nan": torch.nan, "spike": 1e7}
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
    "fill_disk": lambda fault: limit_file_size(fault.get("size", 8192)),
    "free_disk": lambda fault: limit_file_size(None),
    "stall_worker": _stall_a_worker,
    "late_error": _fail_in_the_reduction,
}


class Faults:
    """Arms the faults that are due as a detector's forward begins, and lets them strike after one of its modules."""

    def __init__(self, plan, folder):
        self.plan = plan
        self.folder = Path(folder)
        self.armed = []
        self.victim = None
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
        """Each time that a fault is due adds a byte to its file, so the count outlives the process."""
        fault = self.plan[number]
        count_file = self.folder / f"fault_{number}"
        strikes = 0
        if count_file.exists():
            strikes = count_file.stat().st_size
        due = (
            fault.get("evaluating", False) != model.training
            and fault.get("step", int(model.global_step)) == int(model.global_step)
            and fault.get("frame", batch["frame_id"][0]) in batch["frame_id"]
            and fault.get("rank") in (None, int(os.environ.get("RANK", 0)))
            and len(batch["voxel_coords"]) > fault.get("voxels_above", -1)
            and batch["batch_size"] > fault.get("frames_above", 0)
            and strikes < fault.get("times", float("inf"))
        )
        if due:
            with count_file.open("a") as file:
                file.write("x")
        return due

    def strike(self, module, inputs, output):
        if module is not self.victim:
            return None
        armed = self.armed
        self.armed = []
        if any(fault["kind"] in FACTORS for fault in armed):
            output = as_tensor(output)
        values = getattr(output, "rows", output)  # of a deduplicated map
        for fault in armed:
            factor = fault.get("factor", FACTORS.get(fault["kind"]))
            if fault["kind"] == "grow":
                for parameter in module.parameters():
                    parameter.data.mul_(factor)
            elif factor and fault.get("backward"):
                values.register_hook(lambda gradient, factor=factor: gradient * factor)
            elif factor:
                output = output * factor
            elif fault.get("backward"):
                values.register_hook(lambda _, fault=fault: self.strike_in_backward(fault))
            else:
                EFFECTS[fault["kind"]](fault)
        return output

    def strike_in_backward(self, fault):
        EFFECTS[fault["kind"]](fault)  # a hook's result would replace the gradient


if "FAULT_PLAN" in os.environ:
    Faults(json.loads(os.environ["FAULT_PLAN"]), os.environ["FAULT_FOLDER"])
