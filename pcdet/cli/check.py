"""Find what would give AP 0, before training."""

import argparse
from pathlib import Path

from pcdet.cli import arguments
from pcdet.console import log


def add_arguments(parser: argparse.ArgumentParser) -> None:
    arguments.add_config_arguments(parser)
    arguments.add_output_arguments(parser)
    parser.add_argument("--json", type=Path, metavar="FILE", help="write the findings here")


def run(args: argparse.Namespace) -> int:
    from pcdet.checks.check import check_fully
    from pcdet.io.atomic import write_json

    experiment = arguments.load_experiment(args)
    findings = check_fully(experiment, arguments.output_folder(args, experiment.config_file) / "check.png")
    for finding in findings:
        log.info(f"{'problem' if finding.serious else 'note'}: {finding}")
    problems = sum(finding.serious for finding in findings)
    log.info(f"{problems} problem{'s' * (problems > 1)} to fix." if problems else "No problem found.")
    if args.json:
        write_json(args.json, {"format_version": 1, "findings": [finding._asdict() for finding in findings]})
    return int(problems > 0)
