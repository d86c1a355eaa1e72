"""Whatever departs from plain training or evaluation: what happened, and what was done about it."""

from collections.abc import Sequence
from dataclasses import dataclass
from enum import Enum

from pcdet.errors import first_few


class Cause(str, Enum):
    OUT_OF_MEMORY = "out_of_memory"
    SIZE_LIMIT = "size_limit"
    NON_FINITE = "non_finite"
    SPIKE = "spike"
    DIVERGED = "diverged"
    LOST_DEVICE = "lost_device"
    BUG = "bug"
    UNKNOWN = "unknown"
    OVER_BUDGET = "over_voxel_budget"
    SKIP_BUDGET = "skip_budget"
    OTHER_RANK = "other_rank"

    NO_VOXELS = "no_voxels"
    NO_BOXES = "no_boxes"
    NON_FINITE_POINTS = "non_finite_points"
    UNREADABLE = "unreadable_file"

    PROCESS_DEATH = "process_death"
    HANG = "hang"
    WORKER_DEATH = "worker_death"
    DAMAGED_CHECKPOINT = "damaged_checkpoint"
    FAILED_SAVE = "failed_save"
    FAILED_WRITE = "failed_write"


class Action(str, Enum):
    RETRY = "retry"
    SPLIT = "split"
    RECOMPUTE = "recompute"
    THIN = "thin"
    SKIP = "skip"
    STOP = "stop"
    RESTART = "restart"
    ROLL_BACK = "roll_back"

    LEAVE_OUT = "leave_out"
    SET_ASIDE = "set_aside"
    RESAMPLE = "resample"
    REMOVE_POINTS = "remove_points"
    NO_DETECTIONS = "no_detections"
    FALL_BACK = "fall_back"


@dataclass(frozen=True)
class Incident:
    cause: Cause
    action: Action
    frames: Sequence[str] = ()
    voxels: int = 0
    detail: str = ""

    def __str__(self) -> str:
        frames = f" in frame{'s' * (len(self.frames) > 1)} {first_few(self.frames, 4)}" if self.frames else ""
        voxels = f" ({self.voxels:,} voxels)" if self.voxels else ""
        summary = f"{self.cause.value.replace('_', ' ')}{frames}{voxels} -> {self.action.value.replace('_', ' ')}"
        return f"{summary}: {self.detail}" if self.detail else summary
