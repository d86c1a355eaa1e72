"""Print versions, devices, each operator's backend, and the result of its self-check."""

import argparse

from pcdet.cli import arguments
from pcdet.console import log


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Declare the flags of `pcdet doctor`."""
    arguments.add_device_argument(parser)


def run(args: argparse.Namespace) -> int:
    """Print the report. The exit status is 1 if an operator fails its check."""
    from pcdet.checks.doctor import check_operators, describe_machine
    from pcdet.runtime.devices import choose_device

    log.info("\n".join(describe_machine()))
    device = choose_device(args.device)
    log.info("\n" + _table_row(f"on {device}", "backend", "against its plain-torch reference"))

    status = 0
    for verdict in check_operators(device):
        log.info(_table_row(verdict.operator, verdict.backend, verdict.result))
        if not verdict.passed:
            status = 1
    return status


def _table_row(operator: str, backend: str, result: str) -> str:
    return f"{operator:20}{backend:9}{result}"
