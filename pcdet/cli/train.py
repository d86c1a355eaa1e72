"""Train a detector, and validate it."""

import argparse
from pathlib import Path

from pcdet.cli import arguments
from pcdet.cli.arguments import at_least


def add_arguments(parser: argparse.ArgumentParser) -> None:
    arguments.add_run_arguments(parser)
    add = parser.add_argument_group("training").add_argument
    add("--epochs", type=at_least(1), metavar="N", help="default: OPTIMIZATION.NUM_EPOCHS")
    add("--seed", type=at_least(0), default=666, metavar="N", help="default: %(default)s")
    add("--fix_random_seed", action="store_true", help="no effect: every run is seeded")
    add("--sync_bn", action="store_true", help="BatchNorm over all ranks; batches can then not be split or retried")
    add("--val_interval", type=at_least(0), metavar="EPOCHS", help="default: a tenth of the run; 0: only at its end")
    add("--no_validation", action="store_true", help="not even at the end")
    add("--logger_iter_interval", type=at_least(1), default=50, metavar="STEPS", help="between lines, when piped")
    add = parser.add_argument_group("checkpoints").add_argument
    add("--ckpt", type=Path, metavar="FILE", help="resume from this (default: the output folder's newest)")
    add("--pretrained_model", type=Path, metavar="FILE", help="start from the weights that fit in name and shape")
    add("--ckpt_save_interval", type=at_least(1), default=1, metavar="EPOCHS", help="default: %(default)s")
    add(
        "--ckpt_save_time_interval",
        type=at_least(0, float),
        default=300,
        metavar="SECONDS",
        help="default: %(default)s",
    )
    add("--max_ckpt_save_num", type=at_least(1), default=30, metavar="N", help="epochs kept (default: %(default)s)")
    add = parser.add_argument_group("restarts").add_argument
    add(
        "--max_restarts",
        type=at_least(0),
        default=20,
        metavar="N",
        help="after the process dies (default: %(default)s)",
    )
    add("--no_supervisor", action="store_true", help="for debuggers: train in this process, with no watchdog")
    parser.set_defaults(supervised=False, restarted=False)


def run(args: argparse.Namespace) -> int:
    from pcdet.training.interruption import Interrupted
    from pcdet.training.launch import train
    from pcdet.training.options import RunOptions

    placement, device = arguments.place_process(args)
    flags = {"NUM_EPOCHS": args.epochs, "BATCH_SIZE_PER_GPU": args.batch_size, "USE_AMP": args.use_amp or None}
    experiment = arguments.load_experiment(args, flags)
    options = RunOptions(
        output=arguments.output_folder(args, experiment.config_file),
        seed=args.seed,
        workers=args.workers,
        checkpoint=args.ckpt,
        pretrained=args.pretrained_model,
        sync_batch_norm=args.sync_bn,
        epochs_between_saves=args.ckpt_save_interval,
        seconds_between_saves=args.ckpt_save_time_interval,
        kept_checkpoints=args.max_ckpt_save_num,
        validate=not args.no_validation,
        epochs_between_validations=args.val_interval,
        steps_between_lines=args.logger_iter_interval,
        supervised=args.supervised,
        restarted=args.restarted,
    )
    try:
        with experiment.runtime.applied(device):
            train(experiment, options, device, placement)
    except Interrupted as interrupted:
        return interrupted.exit_status
    return 0
