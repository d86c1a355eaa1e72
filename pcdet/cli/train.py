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
    add("--sync_bn", action="store_true", help="BatchNorm over all ranks; batches can then not be split or retried")
    add("--val_interval", type=at_least(0), metavar="EPOCHS", help="default: a tenth of the run; 0: only at its end")
    add("--num_epochs_to_eval", type=at_least(0), default=0, metavar="N", help="also validate N epochs before the last")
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
    add = parser.add_argument_group("OpenPCDet's flags that have nothing to change here").add_argument
    add("--fix_random_seed", action="store_true", help="every run is seeded")
    add("--merge_all_iters_to_one_epoch", action="store_true", help="the loader never pauses between epochs")
    add("--use_tqdm_to_record", action="store_true", help="a terminal always gets a progress bar")
    add("--wo_gpu_stat", action="store_true", help="no GPU statistics are printed")
    add("--start_epoch", type=int, metavar="N", help="the checkpoint decides")
    add("--max_waiting_mins", type=float, metavar="N", help="validation has nothing to wait for")
    parser.set_defaults(supervised=False, restarted=False)


def run(args: argparse.Namespace) -> int:
    from pcdet.training.interruption import Interrupted
    from pcdet.training.launch import train
    from pcdet.training.options import RunOptions

    command = _fresh_command(args)
    placement, device = arguments.place_process(args)
    flags = {"NUM_EPOCHS": args.epochs, "BATCH_SIZE_PER_GPU": args.batch_size, "USE_AMP": args.use_amp or None}
    experiment = arguments.load_experiment(args, flags)
    options = RunOptions(
        output=arguments.output_folder(args, experiment.config_file),
        command=command,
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
        last_epochs_validated=args.num_epochs_to_eval,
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


def record_last_death(args: argparse.Namespace) -> Path | None:
    """Once the restarts are used up. Returns the incident log, unless the run never began."""
    from pcdet.config.paths import find_config
    from pcdet.training import launch

    return launch.record_last_death(arguments.output_folder(args, find_config(args.cfg)))


def _fresh_command(args: argparse.Namespace) -> tuple[str, ...]:
    """With the flags that decide what is trained, and none that names a checkpoint or a folder."""
    words = ["pcdet", "train", "--cfg", args.cfg]
    for plugin in args.plugin:
        words += ["--plugin", plugin]
    if args.set:
        words += ["--set", *args.set]
    for flag in ("epochs", "batch_size", "device"):
        if getattr(args, flag) is not None:
            words += [f"--{flag}", getattr(args, flag)]
    words += [f"--{flag}" for flag in ("use_amp", "no_validation") if getattr(args, flag)]
    return tuple(map(str, words))
