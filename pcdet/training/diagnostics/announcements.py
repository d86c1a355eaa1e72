"""What a run tells the user about itself."""

import itertools
import shlex
from pathlib import Path

from pcdet.console import log
from pcdet.datasets.source import Source
from pcdet.models import Detector
from pcdet.ops.backend import serving_backend
from pcdet.runtime.devices import describe_device, device_of
from pcdet.training.options import RunOptions
from pcdet.training.step_schedule import StepSchedule


def announce_training(model: Detector, source: Source, epochs: StepSchedule, options: RunOptions) -> None:
    device = device_of(model)
    size = sum(parameter.numel() for parameter in model.parameters())
    ranks = f", one of {epochs.ranks} ranks" if epochs.ranks > 1 else ""
    log.info(
        f"Training {model.settings.name} ({size / 1e6:.2f} M parameters) on {describe_device(device)}"
        f"{ranks}, with the {serving_backend(device)} backend\n"
        f"  data:   {len(source)} {'simulated ' * source.simulated}frames of {source.split} in {source.root}\n"
        f"  steps:  {epochs.count} epochs of {epochs.steps_per_epoch}, "
        f"with a batch size of {epochs.batch_size * epochs.ranks}\n"
        f"  output: {options.output}"
    )


def announce_nothing_to_train(checkpoint: Path, options: RunOptions) -> None:
    """For a finished run that was started again."""
    output = options.output
    folders = (output.with_name(f"{output.name}_fine_tuned_{number}") for number in itertools.count(1))
    unused = next(folder for folder in folders if not folder.exists())
    command = shlex.join([*options.command, "--pretrained_model", str(checkpoint), "--output_dir", str(unused)])
    log.warning(
        "Nothing was trained: this run had already finished. "
        f"To train on, raise --epochs. To fine-tune its weights, on new frames too, run\n  {command}"
    )
