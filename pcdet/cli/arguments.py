"""The flags that several commands share."""

import argparse
import re
from collections.abc import Callable
from pathlib import Path

from pcdet.cli.inputs import GPU_WORKERS, METRES_PER_UNIT


def at_least(least: int, kind: Callable[[str], float] = int) -> Callable[[str], float]:
    """Make an argument's `type`, for a number of that `kind` with a lower bound."""

    def number(text: str) -> float:
        value = kind(text)
        if not value >= least:  # nor is NaN
            raise argparse.ArgumentTypeError(f"{text} is less than {least}")
        return value

    return number


def add_plugin_argument(parser: argparse.ArgumentParser) -> None:
    """Add `--plugin`."""
    parser.add_argument(
        "--plugin",
        type=Path,
        action="append",
        default=[],
        metavar="FILE",
        help="a Python file or package that registers components; may be repeated",
    )


def add_device_argument(parser: argparse.ArgumentParser) -> None:
    """Add `--device`."""
    parser.add_argument("--device", help="cpu, cuda or cuda:N (default: a GPU if there is one)")


def add_config_arguments(parser: argparse.ArgumentParser, required: bool = True) -> None:
    """Add `--cfg`, `--set` and `--plugin`. If `--cfg` is not `required`, a checkpoint supplies the config."""
    config_help = "the model's YAML file"
    if not required:
        config_help += " (default: the config in the checkpoint, or the one shipped config that it fits)"
    parser.add_argument("--cfg", "--cfg_file", type=Path, required=required, metavar="FILE", help=config_help)
    add_set_argument(parser)
    add_plugin_argument(parser)


def add_set_argument(parser: argparse.ArgumentParser) -> None:
    """Add `--set`."""
    parser.add_argument(
        "--set",
        nargs="+",
        action="extend",
        default=[],
        metavar="KEY VALUE",
        help="change keys of the config, such as OPTIMIZATION.LR 0.001",
    )
    # Otherwise argparse would take a value like -1e-3 or -40,40 for a flag.
    parser._negative_number_matcher = re.compile(r"-\.?\d")


def add_output_arguments(parser: argparse.ArgumentParser) -> None:
    """Add the flags that name a run's output folder."""
    parser.add_argument(
        "--output_dir",
        type=Path,
        metavar="DIR",
        help="the run's folder (default: output/<config's folder>/<config's name>/<extra_tag>)",
    )
    parser.add_argument(
        "--extra_tag", default="default", metavar="NAME", help="names the run within output/ (default: %(default)s)"
    )


def add_run_arguments(parser: argparse.ArgumentParser, needs_config: bool = True) -> None:
    """Add what `train` and `test` share: the config, the device, the loader, the output folder and the launcher."""
    add_config_arguments(parser, needs_config)
    add_device_argument(parser)
    parser.add_argument(
        "--batch_size",
        type=at_least(1),
        metavar="N",
        help="frames in a step, over all GPUs (default: OPTIMIZATION.BATCH_SIZE_PER_GPU on each)",
    )
    parser.add_argument(
        "--workers", type=at_least(0), metavar="N", help=f"loader processes (default: {GPU_WORKERS}, or 0 on a CPU)"
    )
    parser.add_argument("--use_amp", action="store_true", help="compute in mixed precision")
    add_output_arguments(parser)
    parser.add_argument("--save_to_file", action="store_true", help="no effect: results are always saved")

    group = parser.add_argument_group("several GPUs")
    group.add_argument(
        "--launcher",
        choices=("none", "pytorch", "slurm"),
        default="none",
        help="what started the processes; torchrun is recognised without it",
    )
    group.add_argument(
        "--tcp_port",
        type=at_least(1),
        default=18888,
        metavar="PORT",
        help="where Slurm's tasks find each other (default: %(default)s)",
    )
    group.add_argument(
        "--local_rank",
        "--local-rank",
        type=at_least(0),
        metavar="N",
        help="this process's number on its machine (default: LOCAL_RANK)",
    )


def add_model_arguments(parser: argparse.ArgumentParser, required: bool, kinds: str) -> None:
    """Add `--ckpt` and `--starter`, which exclude each other. `kinds` says, for the help, what a file may be."""
    group = parser.add_mutually_exclusive_group(required=required)
    group.add_argument("--ckpt", type=Path, metavar="FILE", help=kinds)
    group.add_argument("--starter", action="store_true", help="the model that ships with pcdet, for street scenes")


def add_predictor_arguments(parser: argparse.ArgumentParser, default_threshold: str, required: bool = True) -> None:
    """Add the flags from which `load_predictor` makes a predictor.

    Args:
        parser: The command's parser.
        default_threshold: Says, for the help, what applies without `--score_threshold`.
        required: Whether the command needs to be told its model.
    """

    def score(text: str) -> float | str:
        if text == "suggested":
            return text
        return float(text)

    kinds = "a checkpoint of pcdet or OpenPCDet, or an ONNX file of `export --end_to_end`"
    add_model_arguments(parser, required, kinds)
    parser.add_argument(
        "--score_threshold",
        type=score,
        metavar="X",
        help=f"the lowest score that is kept: a number, or `suggested` (default: {default_threshold})",
    )
    add_config_arguments(parser, required=False)
    add_device_argument(parser)
    parser.add_argument(
        "--precision",
        choices=("float32", "float16", "bfloat16"),
        default="float32",
        help="the type in which the layers compute; the half ones are meant for a GPU (default: %(default)s)",
    )

    add_scan_arguments(parser)


def add_scan_arguments(parser: argparse.ArgumentParser) -> None:
    """Add the flags that replace the keys of DATA_CONFIG.SCANS."""
    group = parser.add_argument_group("for scans unlike the training data")
    group.add_argument(
        "--origin", type=float, nargs=3, metavar=("X", "Y", "Z"), help="subtracted from points, and added to boxes"
    )
    group.add_argument(
        "--intensity_range", type=float, nargs=2, metavar=("LOW", "HIGH"), help="the intensities that become 0 and 1"
    )
    group.add_argument("--columns", type=at_least(3), metavar="N", help="values for each point of a .bin file")
    add_fields_argument(group)
    group.add_argument("--unit", choices=METRES_PER_UNIT, help="that of the scans' coordinates, and so of the boxes")
    group.add_argument(
        "--rotation", type=float, nargs=3, metavar=("ROLL", "PITCH", "YAW"), help="of a tilted sensor, in radians"
    )


def add_topic_argument(parser: argparse._ActionsContainer) -> None:
    """Add `--topic`."""
    parser.add_argument("--topic", metavar="NAME", help="that of the clouds (default: the only one)")


def add_recording_arguments(parser: argparse.ArgumentParser) -> None:
    """Add the flags for running a model on a ROS recording."""
    group = parser.add_argument_group("for ROS recordings")
    add_topic_argument(group)
    group.add_argument(
        "--mounting",
        choices=("tf_static", "config"),
        help="where the sensor's rotation is taken from (default: /tf_static, unless the model was trained on your own "
        "data or --rotation is given)",
    )


def add_timing_arguments(parser: argparse.ArgumentParser) -> None:
    """Add the flags that tell a tracker when and where the scans were taken."""

    def seconds(text: str) -> float:
        if not 0 < float(text) < float("inf"):
            raise argparse.ArgumentTypeError("give a positive number of seconds")
        return float(text)

    group = parser.add_argument_group("for tracking")
    group.add_argument(
        "--poses", type=Path, metavar="FILE", help="the sensor's pose for each scan, in KITTI's or TUM's form"
    )
    group.add_argument(
        "--period",
        type=seconds,
        metavar="SECONDS",
        help="the time between scans (default: by the poses' times or the clouds' stamps, or else 0.1)",
    )


def add_fields_argument(parser: argparse._ActionsContainer) -> None:
    """Add `--fields`, whose value is a list of pairs for DATA_CONFIG.SCANS.FIELDS."""

    def field(text: str) -> tuple[str, str | int]:
        name, _, column = text.partition("=")
        if not name or not column:
            raise argparse.ArgumentTypeError(f"write {text!r} like x=East or z=3")
        if column.isdecimal():
            return name, int(column)
        return name, column

    parser.add_argument(
        "--fields",
        type=field,
        nargs="+",
        default=[],
        metavar="NAME=COLUMN",
        help="the scans' columns for x, y, z or intensity, by name or counted from 1 (default: the usual names)",
    )
