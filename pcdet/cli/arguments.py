"""The arguments that several commands share."""

import argparse
import logging
import re
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Any

from pcdet.console import log
from pcdet.errors import ConfigError

if TYPE_CHECKING:
    import torch

    from pcdet.experiment import Experiment
    from pcdet.inference import Predictor
    from pcdet.runtime.ranks import Placement

_GPU_WORKERS = 4


def at_least(least: int, kind: type = int) -> Callable[[str], Any]:
    def number(text: str) -> Any:
        if not (value := kind(text)) >= least:
            raise argparse.ArgumentTypeError(f"{text} is less than {least}")
        return value

    return number


def add_plugin_argument(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--plugin",
        type=Path,
        action="append",
        default=[],
        metavar="FILE",
        help="a Python file that registers components; may be repeated",
    )


def add_device_argument(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--device", help="cpu, cuda or cuda:N (default: a GPU if there is one)")


def add_config_arguments(parser: argparse.ArgumentParser, required: bool = True) -> None:
    about = "the model's YAML file" + " (default: the config in the checkpoint)" * (not required)
    parser.add_argument("--cfg", "--cfg_file", type=Path, required=required, metavar="FILE", help=about)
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
    add_plugin_argument(parser)


def add_output_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--output_dir", type=Path, metavar="DIR", help="default: output/<config's folder>/<config's name>/<extra_tag>")
    add("--extra_tag", default="default", metavar="NAME", help="names the run within output/")


def add_run_arguments(parser: argparse.ArgumentParser) -> None:
    add_config_arguments(parser)
    add_device_argument(parser)
    add = parser.add_argument
    add("--batch_size", type=at_least(1), metavar="N", help="frames in a step, over all GPUs")
    add("--workers", type=at_least(0), metavar="N", help=f"loader processes (default: {_GPU_WORKERS}, or 0 on a CPU)")
    add("--use_amp", action="store_true", help="mixed precision")
    add_output_arguments(parser)
    add("--save_to_file", action="store_true", help="no effect: results are always saved")
    add = parser.add_argument_group("several GPUs").add_argument
    add("--launcher", choices=("none", "pytorch", "slurm"), default="none", help="torchrun is recognised without it")
    add("--tcp_port", type=at_least(1), default=18888, metavar="PORT", help="where Slurm's tasks meet")
    add("--local_rank", "--local-rank", type=at_least(0), metavar="N", help="default: LOCAL_RANK")


def add_predictor_arguments(parser: argparse.ArgumentParser, usual_threshold: str, required: bool = True) -> None:
    def score(text: str) -> float | str:
        return text if text == "suggested" else float(text)

    add = parser.add_argument
    add(
        "--ckpt", type=Path, required=required, metavar="FILE", help="a checkpoint of pcdet, or with --cfg of OpenPCDet"
    )
    add("--score_threshold", type=score, metavar="X", help=f"a number, or `suggested` (default: {usual_threshold})")
    add_config_arguments(parser, required=False)
    add_device_argument(parser)
    add = parser.add_argument_group("for scans unlike the training data").add_argument
    add("--origin", type=float, nargs=3, metavar=("X", "Y", "Z"), help="subtracted from points, and added to boxes")
    add("--intensity_range", type=float, nargs=2, metavar=("LOW", "HIGH"), help="the values that become 0 and 1")
    add("--columns", type=at_least(3), metavar="N", help="values for each point of a .bin file")


def load_predictor(args: argparse.Namespace) -> "Predictor":
    from pcdet.inference import Predictor
    from pcdet.io.checkpoints import read_checkpoint

    stored = None if args.cfg or not args.set else read_checkpoint(args.ckpt).get("config")
    config = _read_config(args, stored) if args.cfg or stored else None
    load_plugins(args)
    scans = {"origin": args.origin, "intensity_range": args.intensity_range, "columns": args.columns}
    return Predictor.from_checkpoint(args.ckpt, args.device, config=config, **scans)


def load_plugins(args: argparse.Namespace) -> None:
    from pcdet.config import load_plugin

    for path in args.plugin:
        load_plugin(path)


def load_experiment(
    args: argparse.Namespace, optimization: dict[str, Any] | None = None, data_is_enough: bool = False
) -> "Experiment":
    """`optimization` holds the keys that flags set; None leaves a key as it is."""
    from pcdet.config.paths import find_config
    from pcdet.experiment import Experiment

    config = _read_config(args, data_is_enough=data_is_enough)
    if flags := {key: value for key, value in (optimization or {}).items() if value is not None}:
        block = config.get("OPTIMIZATION")
        config["OPTIMIZATION"] = (block if isinstance(block, dict) else {}) | flags
    load_plugins(args)
    return Experiment(config, find_config(args.cfg))


def _read_config(
    args: argparse.Namespace, stored: dict[str, Any] | None = None, data_is_enough: bool = False
) -> dict[str, Any]:
    """That of --cfg, or else the `stored` one, with --set applied."""
    from pcdet.config import load_config
    from pcdet.config.overrides import apply_override
    from pcdet.config.settings import UnknownKeyWarning
    from pcdet.config.yaml_format import plain

    if len(args.set) % 2:
        raise ConfigError(f"--set takes pairs, but got {' '.join(args.set)}", fix="write --set KEY VALUE KEY VALUE ...")
    config = plain(stored or load_config(args.cfg))
    if data_is_enough and "DATASET" in config:  # a data set's own file; all classes are prepared anyway
        config = {"CLASS_NAMES": ["any"], "DATA_CONFIG": config}
    for key, text in zip(args.set[::2], args.set[1::2], strict=True):
        # A key that was typed just now and that nothing reads is a mistake, whereas files carry such keys.
        parts = apply_override(config, key, text).split(".")
        prefixes = "|".join(re.escape(".".join(parts[: end + 1])) for end in range(len(parts)))
        warnings.filterwarnings("error", f"({prefixes}) ", UnknownKeyWarning)
    return config


def place_process(args: argparse.Namespace) -> tuple["Placement", "torch.device"]:
    """Also settles `args.workers`, and makes `args.batch_size` this rank's share."""
    from pcdet.runtime.devices import choose_device
    from pcdet.runtime.ranks import Placement

    placement = Placement.find(args.launcher, args.local_rank, args.tcp_port)
    device = choose_device(args.device, placement.local_rank)
    if placement.rank > 0:
        log.setLevel(logging.WARNING)
    if args.workers is None:
        args.workers = 0 if device.type == "cpu" else _GPU_WORKERS
    if args.batch_size is not None:
        if args.batch_size % placement.world_size:
            problem = (
                f"--batch_size {args.batch_size} is the total, and {placement.world_size} ranks cannot share it evenly"
            )
            raise ConfigError(problem, fix=f"give a multiple of {placement.world_size}")
        args.batch_size //= placement.world_size
    return placement, device


def output_folder(args: argparse.Namespace, config_file: Path) -> Path:
    """The config's group is its folder below the nearest `cfgs/`, if it is under one."""
    if args.output_dir:
        return args.output_dir.expanduser().absolute()
    root = next((folder for folder in config_file.parents if folder.name == "cfgs"), config_file.parent)
    return Path.cwd() / "output" / config_file.parent.relative_to(root) / config_file.stem / args.extra_tag
