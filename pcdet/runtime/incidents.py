"""Whatever departs from plain training or evaluation: what happened, and what was done about it."""

from collections.abc import Sequence
from dataclasses import dataclass
from enum import Enum

from pcdet.errors import first_few


class Cause(str, Enum):
    """What happened. The values are those of `incidents.jsonl`.

    Attributes:
        OUT_OF_MEMORY: an allocation failed, on the device or on the host.
        SIZE_LIMIT: a tensor was too large for a kernel, such as one with 32-bit indices.
        NON_FINITE: the loss, a gradient or a running statistic was NaN or infinite.
        SPIKE: a step was finite, but far beyond the recent ones.
        DIVERGED: the weights or the loss have grown out of bounds.
        LOST_DEVICE: the device no longer works in this process, as after a device-side assert.
        BUG: an error that any batch would meet, such as a wrong shape, type or name.
        UNKNOWN: an error that fits none of the other causes.
        OVER_BUDGET: a batch had more voxels than the voxel budget.
        SKIP_BUDGET: too many steps or frames were skipped.
        OTHER_RANK: under synchronised BatchNorm, another rank had no frames.
        NO_VOXELS: a frame had no point within the range.
        NO_BOXES: a training frame had no ground-truth box.
        NON_FINITE_POINTS: a scan had points with NaN or infinite values.
        UNREADABLE: a scan could not be read.
        UNREADABLE_IMAGE: a camera's image was missing or damaged, or its 2D detections did not fit it.
        PROCESS_DEATH: the process crashed, was killed, or asked to be restarted.
        HANG: a rank or a loader worker made no progress in time.
        WORKER_DEATH: a loader worker died.
        DAMAGED_CHECKPOINT: a checkpoint could not be read.
        FAILED_SAVE: a checkpoint or another of the run's files could not be saved.
        FAILED_WRITE: a log or a standard stream did not take its text.
    """

    # In a step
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

    # In a frame
    NO_VOXELS = "no_voxels"
    NO_BOXES = "no_boxes"
    NON_FINITE_POINTS = "non_finite_points"
    UNREADABLE = "unreadable_file"
    UNREADABLE_IMAGE = "unreadable_image"

    # In the process and its files
    PROCESS_DEATH = "process_death"
    HANG = "hang"
    WORKER_DEATH = "worker_death"
    DAMAGED_CHECKPOINT = "damaged_checkpoint"
    FAILED_SAVE = "failed_save"
    FAILED_WRITE = "failed_write"


class Action(str, Enum):
    """What was done about a cause. The values are those of `incidents.jsonl`.

    Attributes:
        RETRY: the same work is tried again.
        SPLIT: the batch is cut into smaller micro-batches.
        RECOMPUTE: activations are dropped in forward, and computed again in backward.
        THIN: the frame is trained on with a share of its voxels.
        SKIP: the frames are not trained on in this step, or the validation is not done.
        STOP: the run ends with an error.
        RESTART: a new process, or a new loader worker, takes over.
        ROLL_BACK: the run, or BatchNorm's statistics, go back to a healthy state.
        LEAVE_OUT: the frame is left out of its batch, and the skip budget is not charged.
        SET_ASIDE: the frames are not used again until the run is next started by hand.
        RESAMPLE: another frame takes this one's place.
        REMOVE_POINTS: the faulty points are dropped, and the rest of the frame is used.
        DROP_CAMERA: the frame is used without that camera.
        NO_DETECTIONS: in evaluation, the frame counts as having no detections.
        FALL_BACK: something older or slower stands in, such as an earlier checkpoint or plain torch for a kernel.
    """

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
    DROP_CAMERA = "drop_camera"
    NO_DETECTIONS = "no_detections"
    FALL_BACK = "fall_back"


@dataclass(frozen=True)
class Incident:
    """One departure from plain training or evaluation. `str` gives it as one line for a log.

    Attributes:
        cause: what happened.
        action: what was done about it.
        frames: the ids of the frames that it concerns, if any.
        voxels: how many voxels those frames have, or 0 if that is not known.
        detail: the error's message, or another explanation.
    """

    cause: Cause
    action: Action
    frames: Sequence[str] = ()
    voxels: int = 0
    detail: str = ""

    def __str__(self) -> str:
        text = self.cause.value.replace("_", " ")
        if len(self.frames) == 1:
            text += f" in frame {first_few(self.frames, 4)}"
        elif self.frames:
            text += f" in frames {first_few(self.frames, 4)}"
        if self.voxels:
            text += f" ({self.voxels:,} voxels)"
        text += f" -> {self.action.value.replace('_', ' ')}"
        if self.detail:
            text += f": {self.detail}"
        return text
