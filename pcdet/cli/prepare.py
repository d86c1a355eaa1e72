"""Make a data set's infos and object database, and check its scans."""

import argparse
from pathlib import Path
from typing import TYPE_CHECKING

from pcdet.cli import arguments, inputs
from pcdet.cli.reporting import run_reporting_errors
from pcdet.console import log
from pcdet.errors import DataError, raise_together

if TYPE_CHECKING:
    from pcdet.datasets import Source


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Declare the flags of `pcdet prepare`."""
    arguments.add_config_arguments(parser)


def run(args: argparse.Namespace) -> None:
    """Open both splits, which prepares whatever they need, and report their bad scans together."""
    errors = []
    with inputs.open_experiment(args, data_is_enough=True) as experiment:
        for training in (True, False):
            source = experiment.samples(training).source
            errors += _scan_errors(source)
            log.info(f"{source.split}: {len(source)} frames in {source.root}")
    raise_together(errors)


def _scan_errors(source: "Source") -> list[DataError]:
    errors = []
    for index in range(len(source)):
        try:
            source.check_scan(index)
        except DataError as error:
            errors.append(error)
    return errors


def main_of_openpcdet(*functions: str) -> int:
    """Run this command under the arguments of OpenPCDet's `python -m pcdet.datasets...` commands.

    Args:
        *functions: The names by which OpenPCDet's command asks for it, such as `create_kitti_infos`.

    Returns:
        The exit status.
    """
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("function", nargs="?", choices=functions, help="what to do; each prepares all that is needed")
    parser.add_argument("cfg", nargs="?", type=Path, metavar="FILE", help="a data set's YAML, or a model's")
    parser.add_argument("--func", choices=functions, help="the same as the first argument")
    parser.add_argument("--cfg_file", type=Path, metavar="FILE", help="the same as the second argument")
    parser.add_argument("--version", help="the version of nuScenes, such as v1.0-mini")
    parser.add_argument("--with_cam", action="store_true", help="no effect: no model here reads the cameras")
    args = parser.parse_args()

    config_file = args.cfg or args.cfg_file
    if not config_file:
        parser.error("name the YAML file")
    overrides = []
    if args.version:
        overrides = ["DATA_CONFIG.VERSION", args.version]
    return run_reporting_errors(argparse.Namespace(cfg=config_file, set=overrides, plugin=[], run=run))
