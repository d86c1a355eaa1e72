"""Print versions, devices, each operator's backend, and the result of its self-check."""

import argparse

from pcdet.cli import arguments
from pcdet.console import log


def add_arguments(parser: argparse.ArgumentParser) -> None:
    arguments.add_device_argument(parser)


def run(args: argparse.Namespace) -> int:
    from pcdet.checks.doctor import check_operators, describe_machine
    from pcdet.runtime.devices import choose_device

    log.info("\n".join(describe_machine()))
    device, passed = choose_device(args.device), True
    log.info(f"\n{f'on {device}':20}{'backend':9}against its plain-torch twin")
    for verdict in check_operators(device):
        log.info(f"{verdict.operator:20}{verdict.backend:9}{verdict.result}")
        passed &= verdict.passed
    return 0 if passed else 1
