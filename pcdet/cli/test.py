"""Run a checkpoint on the test frames, and score it."""

import argparse
from pathlib import Path

from pcdet.cli import arguments, inputs
from pcdet.cli.arguments import at_least
from pcdet.errors import PcdetError


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Declare the flags of `pcdet test`."""
    arguments.add_run_arguments(parser, needs_config=False)
    parser.add_argument(
        "--eval_tag", default="default", metavar="NAME", help="names this evaluation's folder (default: %(default)s)"
    )
    parser.add_argument("--infer_time", action="store_true", help="report the model's time for a frame")

    group = parser.add_argument_group("checkpoints")
    group.add_argument("--ckpt", type=Path, metavar="FILE", help="a checkpoint of pcdet or OpenPCDet, or an ONNX file")
    group.add_argument("--pretrained_model", type=Path, metavar="FILE", help="weights to lay over it, where they fit")

    group = parser.add_argument_group("every checkpoint of a run")
    group.add_argument(
        "--eval_all", action="store_true", help="score them all instead of --ckpt, and wait for those still to come"
    )
    group.add_argument(
        "--ckpt_dir", type=Path, metavar="DIR", help="where they are (default: ckpt/ in the output folder)"
    )
    group.add_argument(
        "--start_epoch",
        type=at_least(0),
        default=0,
        metavar="N",
        help="pass over the epochs before this one (default: %(default)s)",
    )
    group.add_argument(
        "--max_waiting_mins",
        type=at_least(0, float),
        default=30,
        metavar="N",
        help="how many minutes to wait for the next one (default: %(default)s)",
    )


def run(args: argparse.Namespace) -> None:
    """Evaluate one checkpoint, or all those of a run."""
    if not (args.ckpt or args.eval_all):
        raise PcdetError("no checkpoint is named", fix="give --ckpt FILE, or --eval_all")
    if not (args.cfg or args.ckpt):
        raise PcdetError("--eval_all needs the run's config", fix="give --cfg FILE")

    from pcdet.cli.checkpoint_evaluation import CheckpointEvaluation, EvaluationOptions

    if args.ckpt and args.ckpt.suffix.lower() == ".onnx":
        args.device = args.device or "cpu"
    process = inputs.place_process(args)
    with inputs.open_experiment(args) as experiment:
        options = EvaluationOptions(
            output=inputs.output_folder(args, experiment.config_file),
            tag=args.eval_tag,
            overlay=args.pretrained_model,
            batch_size=process.batch_size,
            workers=process.workers,
            use_amp=args.use_amp,
            report_time=args.infer_time,
        )
        evaluation = CheckpointEvaluation(experiment, options, process.device, process.placement)
        if args.eval_all:
            evaluation.run_all(args.ckpt_dir, args.start_epoch, patience=60 * args.max_waiting_mins)
        else:
            evaluation.run_one(args.ckpt)
