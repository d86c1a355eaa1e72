"""Turns the flags that several commands share into the library's objects."""

import argparse
import logging
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from pcdet.console import log
from pcdet.errors import ConfigError

if TYPE_CHECKING:
    import torch

    from pcdet.experiment import Experiment
    from pcdet.inference import Predictor
    from pcdet.inference.sequence_detection import MountingSource
    from pcdet.runtime.ranks import Placement

GPU_WORKERS = 4  # loader processes, unless --workers is given

METRES_PER_UNIT = {"m": 1.0, "cm": 0.01, "mm": 0.001}


def load_plugins(args: argparse.Namespace) -> None:
    """Import the files of `--plugin`."""
    from pcdet.config import load_plugin

    for path in args.plugin:
        load_plugin(path)


@contextmanager
def open_experiment(
    args: argparse.Namespace, optimization: Mapping[str, object] | None = None, data_is_enough: bool = False
) -> Iterator["Experiment"]:
    """Yield the experiment of `--cfg`, `--set` and `--plugin`.

    Within the block, a key of `--set` that nothing reads is an error. So the model and the optimiser are built in it.

    Args:
        args: The parsed flags.
        optimization: The keys of `OPTIMIZATION` that other flags set. None leaves a key as it is.
        data_is_enough: Whether `--cfg` may be a data set's file, which describes no model.
    """
    from pcdet.config.settings import strict_keys
    from pcdet.experiment import Experiment

    config, config_file = _read_config(args)
    if data_is_enough and "DATASET" in config:
        config = {"CLASS_NAMES": ["any"], "DATA_CONFIG": config}  # all classes are prepared anyway
    overridden_keys = apply_overrides(config, args.set)
    _set_optimization(config, optimization or {})
    load_plugins(args)

    with strict_keys(overridden_keys):
        yield Experiment(config, config_file)


def _read_config(args: argparse.Namespace) -> tuple[dict[str, Any], Path]:
    """The config of `--cfg` or else of `--ckpt`, and the file that it is from."""
    from pcdet.config import load_config
    from pcdet.config.paths import find_config
    from pcdet.config.yaml_format import plain

    if args.cfg:
        return plain(load_config(args.cfg)), find_config(args.cfg)

    from pcdet.inference.exported import read_model_file
    from pcdet.inference.shipped_match import config_of

    return config_of(read_model_file(_model_file(args)), _model_file(args))


def _model_file(args: argparse.Namespace) -> Path:
    from pcdet.models.starter import STARTER_FILE

    return args.ckpt or STARTER_FILE


def load_experiment(args: argparse.Namespace) -> "Experiment":
    """The experiment of `open_experiment`, for a caller that builds its model later, without strict keys."""
    with open_experiment(args) as experiment:
        return experiment


def load_predictor(args: argparse.Namespace) -> "Predictor":
    """Make the predictor of `--ckpt`, or the starter. Its config is `--cfg` or else its own, with `--set` applied."""
    from pcdet.config.settings import strict_keys
    from pcdet.inference import Predictor

    if args.ckpt is None:
        if args.cfg:
            fix = "give its checkpoint with --ckpt; or, for the starter model, give scans and no --cfg"
            raise ConfigError("a config has no trained weights", path=args.cfg, fix=fix)
        log.info("Using the starter model, which has seen only simulated streets")

    config = None
    overridden_keys = []
    if args.cfg or args.set:
        config, _ = _read_config(args)
        overridden_keys = apply_overrides(config, args.set)
    load_plugins(args)

    with strict_keys(overridden_keys):
        return Predictor.from_checkpoint(
            _model_file(args),
            args.device,
            config=config,
            origin=args.origin,
            scale=METRES_PER_UNIT.get(args.unit),
            rotation=args.rotation,
            intensity_range=args.intensity_range,
            columns=args.columns,
            fields=dict(args.fields) or None,
            precision=args.precision,
        )


def mounting_source(args: argparse.Namespace) -> "MountingSource":
    """`--mounting`, over which `--rotation` takes precedence."""
    if args.rotation is None:
        return args.mounting
    if args.mounting == "tf_static":
        raise ConfigError("--rotation and --mounting tf_static both give the rotation", fix="leave one out")
    return "config"


def apply_overrides(config: dict[str, Any], words: list[str]) -> list[str]:
    """Apply the words of `--set` in place, and return the paths of the keys that they set."""
    from pcdet.config.overrides import apply_override, dotted_paths

    if len(words) % 2:
        raise ConfigError(f"--set takes pairs, but got {' '.join(words)}", fix="write --set KEY VALUE KEY VALUE ...")
    paths_in_files = set(dotted_paths(config))
    paths = []
    for key, text in zip(words[::2], words[1::2], strict=True):
        paths.append(apply_override(config, key, text))
    # A value can be a block, with keys of its own.
    added_paths = [path for path in dotted_paths(config) if path not in paths_in_files]
    return paths + added_paths


def _set_optimization(config: dict[str, Any], values: Mapping[str, object]) -> None:
    given = {key: value for key, value in values.items() if value is not None}
    if not given:
        return
    block = config.get("OPTIMIZATION")
    if not isinstance(block, dict):
        block = {}
    config["OPTIMIZATION"] = block | given


class Process(NamedTuple):
    """This process's part in a run.

    Attributes:
        placement: Its rank among the others.
        device: Where it computes.
        workers: The number of its loader processes.
        batch_size: Its share of `--batch_size`, or None if the config decides.
    """

    placement: "Placement"
    device: "torch.device"
    workers: int
    batch_size: int | None


def place_process(args: argparse.Namespace) -> Process:
    """Find this process's rank and device. All ranks but the first then log only their warnings."""
    from pcdet.runtime.devices import choose_device
    from pcdet.runtime.ranks import Placement

    placement = Placement.find(args.launcher, args.local_rank, args.tcp_port)
    device = choose_device(args.device, placement.local_rank)
    if placement.rank > 0:
        log.setLevel(logging.WARNING)

    if args.workers is not None:
        workers = args.workers
    elif device.type == "cpu":
        workers = 0
    else:
        workers = GPU_WORKERS
    return Process(placement, device, workers, _share_of_batch(args.batch_size, placement.world_size))


def _share_of_batch(total: int | None, world_size: int) -> int | None:
    if total is None:
        return None
    if total % world_size:
        problem = f"--batch_size {total} is the total, and {world_size} ranks cannot share it evenly"
        raise ConfigError(problem, fix=f"give a multiple of {world_size}")
    return total // world_size


def output_folder(args: argparse.Namespace, config_file: Path) -> Path:
    """`--output_dir`, or else `output/<group>/<config's name>/<extra_tag>`, as in OpenPCDet."""
    if args.output_dir:
        return args.output_dir.expanduser().absolute()
    return Path.cwd() / "output" / _config_group(config_file) / config_file.stem / args.extra_tag


def _config_group(config_file: Path) -> Path:
    """The config's folder below the nearest `cfgs/`. It is empty if the config is under none."""
    for folder in config_file.parents:
        if folder.name == "cfgs":
            return config_file.parent.relative_to(folder)
    return Path()
