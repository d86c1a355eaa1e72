"""Find objects in scans, with a checkpoint alone."""

import argparse
from collections import Counter
from pathlib import Path

from pcdet.cli import arguments
from pcdet.console import log, track
from pcdet.errors import PcdetError, raise_together


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("scans", type=Path, nargs="+", metavar="SCAN", help="files, or folders of them")
    add("--out", type=Path, default=Path("predictions"), metavar="DIR", help="default: %(default)s")
    formats = "json", "text", "sustechpoints", "labelcloud", "supervisely"
    add("--format", choices=formats, default="json", help="all but json are label files, without scores")
    add("--overwrite", action="store_true", help="replace files in --out that are not earlier predictions in json")
    arguments.add_predictor_arguments(parser, "the config's for json, otherwise suggested")


def run(args: argparse.Namespace) -> None:
    from pcdet.datasets.custom.conventions import LabelSettings
    from pcdet.inference.predictor import Threshold
    from pcdet.inference.writers import find_scans, is_prediction, result_file, write_prediction

    scans, predictor = find_scans(args.scans), arguments.load_predictor(args)
    targets = {scan: result_file(args.out, name, scan, args.format) for name, scan in scans.items()}
    for scan, path in targets.items():
        if path.exists() and (path.samefile(scan) or not (args.overwrite or is_prediction(path))):
            fix = "choose another --out" + ", or add --overwrite" * (not path.samefile(scan))
            raise PcdetError("the file exists, and may hold someone's work", path=path, fix=fix)
    threshold: Threshold = (
        "suggested" if args.score_threshold is None and args.format != "json" else args.score_threshold
    )
    convention = getattr(predictor.data_settings, "labels", LabelSettings())
    counts, errors = Counter[str](), []
    for scan, path in track(targets.items(), "Detecting", len(targets)):
        try:
            found = predictor(scan, threshold)
        except PcdetError as error:
            errors.append(error)
            continue
        write_prediction(path, found, scan, args.format, convention)
        counts.update(found.names.tolist())
    if done := len(targets) - len(errors):
        listed = ", ".join(f"{count} {name}" for name, count in counts.most_common()) or "nothing"
        log.info(f"Found {listed} in {done} scans. The files are in {args.out.absolute()}")
    raise_together(errors)
