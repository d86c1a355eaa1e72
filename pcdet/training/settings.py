"""The OPTIMIZATION block."""

from typing import Annotated, Literal

from pydantic import Field, NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt

from pcdet.config.settings import Settings

Momentum = Annotated[float, Field(ge=0, lt=1)]


class GuardSettings(Settings):
    """OPTIMIZATION.GUARD. In Python, pass the keys in lower case."""

    model_config = Settings.model_config | {"populate_by_name": True}

    voxel_budget: PositiveInt | None = None  # voxels in one pass; a larger batch is split
    frames_per_pass: PositiveInt | None = None  # gradient accumulation
    learn_budget: bool = True  # from exhausted memory
    thinnest_share: float = Field(default=0.125, gt=0, le=1)  # of a frame's voxels; 1 never thins
    max_skips_in_a_row: NonNegativeInt = 10
    max_skipped_share: float = Field(default=0.2, ge=0, le=1)
    spike_factor: float | None = Field(
        default=10, gt=1, le=1e9
    )  # times the recent steps' levels; None trains on spikes
    hang_timeout: PositiveFloat = 600  # seconds


class Optimization(Settings):
    batch_size_per_gpu: PositiveInt
    num_epochs: PositiveInt
    optimizer: Literal["adam_onecycle", "adam_cosineanneal", "adam", "sgd"]
    lr: PositiveFloat
    weight_decay: NonNegativeFloat = 0.0
    grad_norm_clip: PositiveFloat | None = None
    betas: tuple[Momentum, Momentum] | None = None
    momentum: Momentum = 0.9  # sgd

    # adam_onecycle
    moms: tuple[Momentum, Momentum] = (0.95, 0.85)
    pct_start: float = Field(default=0.4, ge=0, le=1)
    div_factor: PositiveFloat = 10

    # adam_cosineanneal
    warmup_iter: NonNegativeInt = 0  # steps

    # adam and sgd
    decay_step_list: tuple[NonNegativeFloat, ...] = ()  # epochs
    lr_decay: PositiveFloat = 0.1
    lr_clip: NonNegativeFloat = 0.0
    lr_warmup: bool = False
    warmup_epoch: NonNegativeFloat = 1

    use_amp: bool = False
    amp_dtype: Literal["auto", "bfloat16", "float16"] = "auto"
    loss_scale_fp16: PositiveFloat = 2.0**16
    guard: GuardSettings = GuardSettings()
