"""What a run tells the user about itself."""

import shlex
from pathlib import Path

from pcdet.console import log
from pcdet.datasets.source import Source
from pcdet.errors import counted
from pcdet.models import Detector
from pcdet.ops.backend import serving_backend
from pcdet.runtime.devices import describe_device, device_of
from pcdet.training.options import RunOptions
from pcdet.training.step_schedule import StepSchedule


def announce_training(model: Detector, source: Source, schedule: StepSchedule, options: RunOptions) -> None:
    """Before the first step: what is trained, where, on which data, and for how long."""
    device = device_of(model)
    size = sum(parameter.numel() for parameter in model.parameters())
    where = describe_device(device)
    if schedule.world_size > 1:
        where += f", one of {schedule.world_size} ranks"
    frames = "frames"
    if source.simulated:
        frames = "simulated frames"
    log.info(
        f"Training {model.settings.name} ({size / 1e6:.2f} M parameters) on {where}, "
        f"with the {serving_backend(device)} backend\n"
        f"  data:   {len(source)} {frames} of {source.split} in {source.root}\n"
        f"  steps:  {counted(schedule.epochs, 'epoch')} of {schedule.steps_per_epoch}, "
        f"with a batch size of {schedule.frames_per_step}\n"
        f"  output: {options.output}"
    )


def announce_stop(step: int, total_steps: int, saved_step: int) -> None:
    """After a signal. `saved_step` lags behind `step` after skips, or if the disk is full."""
    onward = f"step {saved_step}"
    if saved_step == step:
        onward = "there"
    log.info(f"Stopped after {step} of {total_steps} steps. The same command goes on from {onward}.")


def announce_skipped_ending(skipped_steps: int) -> None:
    """For a run that has reached its end with its last steps skipped."""
    steps = f"{skipped_steps} steps were"
    if skipped_steps == 1:
        steps = "step was"
    log.warning(f"The last {steps} skipped. The same command makes up for that once the cause is fixed.")


def announce_nothing_to_train(checkpoint: Path, options: RunOptions) -> None:
    """For a finished run that was started again."""
    folder = _unused_fine_tuning_folder(options.output)
    command = shlex.join([*options.command, "--pretrained_model", str(checkpoint), "--output_dir", str(folder)])
    log.warning(
        "Nothing was trained: this run had already finished. "
        f"To train on, raise --epochs. To fine-tune its weights, on new frames too, run\n  {command}"
    )


def _unused_fine_tuning_folder(output: Path) -> Path:
    number = 1
    while True:
        folder = output.with_name(f"{output.name}_fine_tuned_{number}")
        if not folder.exists():
            return folder
        number += 1
