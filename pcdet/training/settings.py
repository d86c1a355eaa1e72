"""The OPTIMIZATION block of a config."""

from typing import Annotated, Literal

import torch
from pydantic import Field, NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt

from pcdet.config.settings import Settings
from pcdet.runtime import devices

Momentum = Annotated[float, Field(ge=0, lt=1)]


class GuardSettings(Settings):
    """`OPTIMIZATION.GUARD`: the limits of the guarded step. In Python, pass the keys in lower case."""

    model_config = Settings.model_config | {"populate_by_name": True}

    voxel_budget: PositiveInt | None = None
    """The most voxels in one micro-batch. A larger batch is split, and a larger frame goes alone."""
    frames_per_pass: PositiveInt | None = None
    """The most frames in one micro-batch, for gradient accumulation. The batch size stays the frames in a step."""
    learn_budget: bool = True
    """Whether exhausted memory lowers the voxel budget of later steps. False also ignores what a checkpoint has
    learned, as after a move to a larger GPU."""
    thinnest_share: float = Field(default=0.125, gt=0, le=1)
    """The least share of its voxels that a frame which does not fit is thinned to. With 1 no frame is thinned."""
    max_skips_in_a_row: NonNegativeInt = 10
    """Training stops once more steps than this in a row are skipped."""
    max_skipped_share: float = Field(default=0.2, ge=0, le=1)
    """Training stops once more than this share of the frames in the last 500 steps is skipped, if that is also more
    than `MAX_SKIPS_IN_A_ROW` steps' worth."""
    spike_factor: float | None = Field(default=10, gt=1, le=1e9)
    """A step is skipped if the mean square of a BatchNorm's input is more than this many times that of recent steps,
    or the gradient's norm more than the square of it. Null trains on spikes."""
    hang_timeout: PositiveFloat = 600
    """The seconds that one batch may take, loading and first compilation included, before the process is restarted."""


class OptimizationSettings(Settings):
    """`OPTIMIZATION`: the length of the run, the optimiser with its schedule, and the precision."""

    batch_size_per_gpu: PositiveInt
    """The frames that each rank takes in one step."""
    num_epochs: PositiveInt
    """How many times the run goes through the training frames."""
    optimizer: Literal["adam_onecycle", "adam_cosineanneal", "adamw", "adam", "sgd", "muon_onecycle"]
    """The optimiser and its schedule. The first three are AdamW, and `adamw`, `adam` and `sgd` lower their rate in
    steps. `muon_onecycle` has the schedule and the keys of `adam_onecycle`, with Muon for the hidden layers."""
    lr: PositiveFloat
    """The highest learning rate of the schedule. It is not rescaled for the batch size."""
    weight_decay: NonNegativeFloat = 0.0
    """The weight decay of all parameters. It is decoupled for AdamW, and an L2 penalty for `adam` and `sgd`."""
    grad_norm_clip: PositiveFloat | None = None
    """The gradient is scaled down to this L2 norm if it is larger. Null does not clip."""
    betas: tuple[Momentum, Momentum] | None = None
    """Adam's two decay rates: by default 0.9 and 0.999 for `adam`, and 0.9 and 0.99 for AdamW. For `adam_onecycle`
    and `adam_cosineanneal`, `MOMS` takes the place of the first."""
    momentum: Momentum = 0.9
    """The momentum of `sgd`."""

    moms: tuple[Momentum, Momentum] = (0.95, 0.85)
    """For `adam_onecycle` and `adam_cosineanneal`: Adam's first decay rate at both ends of the run, and after
    `PCT_START` of it."""
    pct_start: float = Field(default=0.4, ge=0, le=1)
    """The share of the steps in which that decay rate falls, and in which `adam_onecycle`'s learning rate rises."""
    div_factor: PositiveFloat = 10
    """The learning rate starts at `LR` divided by this, for `adam_onecycle`, with `LR_WARMUP`, and in `adamw`'s
    warm-up."""

    warmup_iter: NonNegativeInt = 0
    """The steps in which the learning rate rises linearly, for `adamw`, and from a third of `LR` for
    `adam_cosineanneal`."""

    decay_step_list: tuple[NonNegativeFloat, ...] = ()
    """For `adamw`, `adam` and `sgd`: the epochs after which the learning rate is multiplied by `LR_DECAY`."""
    lr_decay: PositiveFloat = 0.1
    """For `adamw`, `adam` and `sgd`: the factor on the learning rate at each epoch of `DECAY_STEP_LIST`."""
    lr_clip: NonNegativeFloat = 0.0
    """For `adamw`, `adam` and `sgd`: the learning rate does not decay below this."""
    lr_warmup: bool = False
    """For `adamw`, `adam` and `sgd`: whether the learning rate first rises to `LR` along a cosine."""
    warmup_epoch: NonNegativeFloat = 1
    """For `adamw`, `adam` and `sgd`: the epochs that `LR_WARMUP` lasts."""

    use_amp: bool = False
    """Whether training and validation use mixed precision, as with `--use_amp`."""
    amp_dtype: Literal["auto", "bfloat16", "float16"] = "auto"
    """The half-precision type of `USE_AMP`. `auto` takes bfloat16, unless the GPU lacks it."""
    loss_scale_fp16: PositiveFloat = 2.0**16
    """The first loss scale under float16. It halves after an overflow, and doubles after 2,000 steps without one."""
    guard: GuardSettings = GuardSettings()
    """The limits of the guarded step."""

    def autocast_dtype(self, device: torch.device) -> torch.dtype | None:
        """The half-precision type to use on `device`, or None without `USE_AMP`."""
        if not self.use_amp:
            return None
        return devices.amp_dtype(device, self.amp_dtype)
