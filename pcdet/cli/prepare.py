"""Make a data set's infos and object database, and check its scans."""

import argparse
from pathlib import Path

from pcdet.cli import arguments
from pcdet.cli.reporting import run_reporting_errors
from pcdet.console import log
from pcdet.errors import DataError, raise_together


def add_arguments(parser: argparse.ArgumentParser) -> None:
    arguments.add_config_arguments(parser)


def run(args: argparse.Namespace) -> None:
    experiment, errors = arguments.load_experiment(args, data_is_enough=True), []
    for training in (True, False):
        source = experiment.samples(training).source
        for index in range(len(source)):
            try:
                source.check_scan(index)
            except DataError as error:
                errors.append(error)
        log.info(f"{source.split}: {len(source)} frames in {source.root}")
    raise_together(errors)


def main_of_openpcdet(function: str) -> int:
    """Under the arguments of OpenPCDet's `python -m pcdet.datasets...` commands."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("function", nargs="?", choices=[function])
    parser.add_argument("cfg", nargs="?", type=Path, metavar="FILE", help="a data set's YAML, or a model's")
    parser.add_argument("--func", choices=[function])
    parser.add_argument("--cfg_file", type=Path, metavar="FILE")
    parser.add_argument("--version", help="of nuScenes, such as v1.0-mini")
    parser.add_argument("--with_cam", action="store_true", help="no effect: no model here reads the cameras")
    given = parser.parse_args()
    if not (path := given.cfg or given.cfg_file):
        parser.error("name the YAML file")
    changes = ["DATA_CONFIG.VERSION", given.version] if given.version else []
    return run_reporting_errors(argparse.Namespace(cfg=path, set=changes, plugin=[], run=run))
