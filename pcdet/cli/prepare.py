"""Make a data set's infos and object database, and check its scans."""

import argparse

from pcdet.cli import arguments
from pcdet.console import log
from pcdet.errors import DataError, raise_together


def add_arguments(parser: argparse.ArgumentParser) -> None:
    arguments.add_config_arguments(parser)


def run(args: argparse.Namespace) -> None:
    experiment, errors = arguments.load_experiment(args), []
    for training in (True, False):
        source = experiment.samples(training).source
        for index in range(len(source)):
            try:
                source.check_scan(index)
            except DataError as error:
                errors.append(error)
        log.info(f"{source.split}: {len(source)} frames in {source.root}")
    raise_together(errors)
