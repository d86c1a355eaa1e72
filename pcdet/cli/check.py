"""Find what would give AP 0, before training."""

import argparse
from pathlib import Path

from pcdet.cli import arguments, inputs
from pcdet.console import log


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Declare the flags of `pcdet check`."""
    arguments.add_config_arguments(parser)
    arguments.add_output_arguments(parser)
    parser.add_argument("--json", type=Path, metavar="FILE", help="write the findings here")


def run(args: argparse.Namespace) -> int:
    """Print the findings. The exit status is 1 if any is serious."""
    from pcdet.checks.check import check_fully
    from pcdet.io.atomic import write_json

    with inputs.open_experiment(args) as experiment:
        picture = inputs.output_folder(args, experiment.config_file) / "check.png"
        findings = check_fully(experiment, picture)

    for finding in findings:
        if finding.serious:
            log.info(f"problem: {finding}")
        else:
            log.info(f"note: {finding}")
    problem_count = sum(finding.serious for finding in findings)
    log.info(_summary(problem_count))

    if args.json:
        write_json(args.json, {"format_version": 1, "findings": [finding._asdict() for finding in findings]})
    return int(problem_count > 0)


def _summary(problem_count: int) -> str:
    if problem_count == 0:
        return "No problem found."
    if problem_count == 1:
        return "1 problem to fix."
    return f"{problem_count} problems to fix."
