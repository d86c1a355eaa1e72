"""Train a detector, and validate it."""

import argparse
from pathlib import Path

from pcdet.cli import arguments, inputs
from pcdet.cli.arguments import at_least


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Declare the flags of `pcdet train`."""
    arguments.add_run_arguments(parser)
    _add_training_arguments(parser)
    _add_checkpoint_arguments(parser)
    _add_restart_arguments(parser)
    _add_inert_arguments(parser)
    parser.set_defaults(supervised=False, restarted=False)  # the supervisor sets these


def _add_training_arguments(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("training")
    group.add_argument(
        "--epochs", type=at_least(1), metavar="N", help="the length of the run (default: OPTIMIZATION.NUM_EPOCHS)"
    )
    group.add_argument(
        "--seed",
        type=at_least(0),
        default=666,
        metavar="N",
        help="decides the first weights, the order of the frames and their augmentation (default: %(default)s)",
    )
    group.add_argument(
        "--sync_bn", action="store_true", help="BatchNorm over all ranks; batches can then not be split or retried"
    )
    group.add_argument(
        "--val_interval",
        type=at_least(0),
        metavar="EPOCHS",
        help="how often to validate; 0 is only at the end (default: a tenth of the run)",
    )
    group.add_argument(
        "--num_epochs_to_eval",
        type=at_least(0),
        default=0,
        metavar="N",
        help="also validate the N epochs before the last",
    )
    group.add_argument("--no_validation", action="store_true", help="do not validate, not even at the end")
    group.add_argument(
        "--logger_iter_interval",
        type=at_least(1),
        default=50,
        metavar="STEPS",
        help="how often progress is printed when the output is piped (default: %(default)s)",
    )


def _add_checkpoint_arguments(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("checkpoints")
    group.add_argument(
        "--ckpt", type=Path, metavar="FILE", help="resume from this (default: the output folder's newest)"
    )
    group.add_argument(
        "--pretrained_model", type=Path, metavar="FILE", help="start from the weights that fit in name and shape"
    )
    group.add_argument(
        "--ckpt_save_interval",
        type=at_least(1),
        default=1,
        metavar="EPOCHS",
        help="how often an epoch's checkpoint is saved (default: %(default)s)",
    )
    group.add_argument(
        "--ckpt_save_time_interval",
        type=at_least(0, float),
        default=300,
        metavar="SECONDS",
        help="how often the latest state is saved within an epoch (default: %(default)s)",
    )
    group.add_argument(
        "--max_ckpt_save_num",
        type=at_least(1),
        default=30,
        metavar="N",
        help="how many epochs' checkpoints are kept (default: %(default)s)",
    )


def _add_restart_arguments(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("restarts")
    group.add_argument(
        "--max_restarts",
        type=at_least(0),
        default=20,
        metavar="N",
        help="how often training is started again after its process dies (default: %(default)s)",
    )
    group.add_argument(
        "--no_supervisor", action="store_true", help="for debuggers: train in this process, with no watchdog"
    )


def _add_inert_arguments(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("OpenPCDet's flags that have nothing to change here")
    group.add_argument("--fix_random_seed", action="store_true", help="no effect: every run is seeded")
    group.add_argument(
        "--merge_all_iters_to_one_epoch", action="store_true", help="no effect: the loader never pauses between epochs"
    )
    group.add_argument(
        "--use_tqdm_to_record", action="store_true", help="no effect: a terminal always gets a progress bar"
    )
    group.add_argument("--wo_gpu_stat", action="store_true", help="no effect: no GPU statistics are printed")
    group.add_argument("--start_epoch", type=int, metavar="N", help="no effect: the checkpoint decides")
    group.add_argument(
        "--max_waiting_mins", type=float, metavar="N", help="no effect: validation has nothing to wait for"
    )


def run(args: argparse.Namespace) -> int:
    """Train in this process, and return the exit status. `supervisor.run_training` is what leads here."""
    from pcdet.training.interruption import Interrupted
    from pcdet.training.launch import train
    from pcdet.training.options import RunOptions

    process = inputs.place_process(args)
    optimization = {"NUM_EPOCHS": args.epochs, "BATCH_SIZE_PER_GPU": process.batch_size}
    if args.use_amp:
        optimization["USE_AMP"] = True

    with inputs.open_experiment(args, optimization) as experiment:
        options = RunOptions(
            output=inputs.output_folder(args, experiment.config_file),
            command=_fresh_command(args),
            seed=args.seed,
            workers=process.workers,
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
            with experiment.runtime.applied(process.device):
                train(experiment, options, process.device, process.placement)
        except Interrupted as interrupted:
            return interrupted.exit_status
    return 0


def record_last_death(args: argparse.Namespace) -> Path | None:
    """Log how the last process died, once the restarts are used up. Returns that log, unless the run never began."""
    from pcdet.config.paths import find_config
    from pcdet.training import launch

    return launch.record_last_death(inputs.output_folder(args, find_config(args.cfg)))


def _fresh_command(args: argparse.Namespace) -> tuple[str, ...]:
    """The command that advice builds on: with the flags that decide what is trained, but no checkpoint or folder."""
    words = ["pcdet", "train", "--cfg", args.cfg]
    for plugin in args.plugin:
        words += ["--plugin", plugin]
    if args.set:
        words += ["--set", *args.set]

    options = {"--epochs": args.epochs, "--batch_size": args.batch_size, "--device": args.device}
    for flag, value in options.items():
        if value is not None:
            words += [flag, value]
    if args.use_amp:
        words.append("--use_amp")
    if args.no_validation:
        words.append("--no_validation")
    return tuple(str(word) for word in words)
