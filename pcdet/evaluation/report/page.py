"""Writes the report: one file with no scripts, which loads nothing."""

import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple
from xml.etree.ElementTree import Element, tostring

import numpy as np
import torch
from matplotlib.ticker import MaxNLocator

from pcdet.checks.subsampling import spread_over
from pcdet.errors import counted
from pcdet.evaluation.report.analysis import MIN_IOU, POOR_IOU, Analysis, analyse
from pcdet.evaluation.report.charts import frame_picture, line_chart
from pcdet.evaluation.report.markup import Content, element, shaded_cell, table
from pcdet.io.atomic import write_bytes
from pcdet.ops import points_in_boxes
from pcdet.ops.backend import on_the_host
from pcdet.structures import Boxes
from pcdet.structures.geometry import Array
from pcdet.visualization.view import DETECTION_COLOUR, LABEL_COLOUR

REPORT_NAME = "report.html"
START = b'<!DOCTYPE html>\n<html lang="en" data-made-by="pcdet">'

_COUNTED_FRAMES = 100  # whose scans are read, for the points in their boxes
_POINT_BANDS = (0, 1, 5, 20, 100, 500)
_WORST_FRAMES = 4
_MOST_SUSPECTS = 100
_MISSED_COLOUR = "#ff4fd8"
_WRONG_COLOUR = "#4db8ff"
_STYLE = """
:root { color-scheme: light dark }
body { font: 15px/1.5 system-ui, sans-serif; max-width: 76rem; margin: 2rem auto; padding: 0 1rem }
h1, h2, th, figcaption, .legend { overflow-wrap: anywhere }
h2 { margin-top: 2.5rem; border-bottom: 1px solid #8886 }
p { max-width: 52rem }
pre, .wide { overflow-x: auto }
table { border-collapse: collapse; font-variant-numeric: tabular-nums; margin-bottom: 1rem }
th, td { padding: 0.25rem 0.7rem; text-align: right; border-bottom: 1px solid #8883; min-width: 3.5rem }
tr th:first-child { text-align: left }
figure { display: inline-block; margin: 0 1.5rem 1rem 0; vertical-align: top; max-width: min(100%, 560px) }
figcaption { font-weight: 600 }
svg { max-width: 100%; font-size: 12px; fill: currentColor }
svg.frame { background: #11151c }
.legend { max-width: 440px }
.legend span { display: inline-block; margin-right: 1rem }
"""


class EvaluatedFrames(NamedTuple):
    """What was evaluated, all in one frame of reference, in metres.

    Attributes:
        names: Each frame's.
        labels: Each frame's boxes with `names`, which need not be of the classes.
        detections: Each frame's boxes with `names` and `scores`.
        class_names: The classes.
        points: Gives a frame's points `[N, 3 or more]` by its position, or None if they cannot be had.
    """

    names: Sequence[str]
    labels: Sequence[Boxes[Array]]
    detections: Sequence[Boxes[Array]]
    class_names: Sequence[str]
    points: Callable[[int], Array | None]


def write_report(path: Path, title: str, scores: str, frames: EvaluatedFrames, curves: Mapping[str, Array]) -> None:
    """Write the page.

    Args:
        path: The file.
        title: Says what was evaluated.
        scores: The benchmark's table.
        frames: The labels and detections.
        curves: Of the training run, by their titles: rows `[N, 2]` of a step and a value.
    """
    analysis = analyse(frames.labels, frames.detections, frames.class_names)
    body = [
        element("h1", title),
        element("pre", scores),
        *_curves(analysis, curves),
        *_confusion(analysis),
        *_box_errors(analysis),
        *_recalls(analysis, frames),
        *_suspects(analysis, frames),
        *_worst_frames(analysis, frames),
    ]
    head = [
        element("meta", charset="utf-8"),
        element("meta", name="viewport", content="width=device-width"),
        element("title", title),
        element("style", _STYLE),
    ]
    parts = (element("head", *head), element("body", *body))
    write_bytes(path, START + b"".join(tostring(part, method="html") for part in parts) + b"</html>\n")


def _curves(analysis: Analysis, curves: Mapping[str, Array]) -> Iterator[Element]:
    yield element("h2", "Curves")
    yield element(
        "p",
        f"From here on, a detection and a label are a pair if their 3D IoU is at least {MIN_IOU}. That is looser than "
        "any benchmark, so that a poor box shows as a poor box, and not as a miss.",
    )
    for title, line in curves.items():
        yield line_chart(title, {title: line}, "step")
    lines = {curve.name: np.column_stack([curve.recall, curve.precision]) for curve in analysis.curves}
    yield line_chart("precision", lines, "recall", bounds=np.array([[0, 0], [1, 1]]))


def _confusion(analysis: Analysis) -> Iterator[Element]:
    yield element("h2", "Confusion")
    thresholds = ", ".join(f"{name} {score:.2f}" for name, score in analysis.thresholds.items())
    yield element("p", f"The rows are labels. A detection counts from the score of its class's best F1: {thresholds}.")
    counts = analysis.confusion()
    classes = len(analysis.class_names)
    totals = np.vstack([counts[:classes].sum(1, keepdims=True).repeat(classes + 1, 1), *[counts.sum(0)] * 2])
    rows: list[list[Content]] = []
    for row, title in enumerate([*analysis.class_names, "(other labels)", "(background)"]):
        cells = [
            shaded_cell(f"{count:,}", count / max(1, totals[row, column]), is_good=row == column < classes)
            for column, count in enumerate(counts[row, : classes + (row < classes)])
        ]
        rows.append([title, *cells])
    yield table(["detected as", *analysis.class_names, "(missed)"], rows)


def _box_errors(analysis: Analysis) -> Iterator[Element]:
    yield element("h2", "Errors of the boxes")
    yield element(
        "p",
        "These are medians over the right detections, with the 90th percentile in brackets. Height and sizes are "
        "signed, detection minus label, so that a bias shows. A heading is measured to the nearer end of the label.",
    )
    rows = []
    for name in analysis.class_names:
        errors = analysis.box_errors(name)
        if len(errors) == 0:
            continue
        turns = np.degrees(np.abs(errors[:, 6]))
        cells = [_spread(np.hypot(errors[:, 0], errors[:, 1]), ".2f")]
        cells += [_spread(errors[:, column], "+.2f") for column in range(2, 6)]
        cells += [_spread(np.minimum(turns, 180 - turns), ".1f"), f"{(turns > 90).mean():.0%}"]
        rows.append([name, f"{len(errors):,}", *cells])
    sizes = ["length (m)", "width (m)", "height (m)"]
    yield table(["class", "boxes", "centre in x, y (m)", "centre in z (m)", *sizes, "heading (°)", "reversed"], rows)


def _spread(errors: Array, style: str) -> str:
    return f"{np.median(errors):{style}} ({np.quantile(np.abs(errors), 0.9):{style.lstrip('+')}})"


def _recalls(analysis: Analysis, frames: EvaluatedFrames) -> Iterator[Element]:
    yield element("h2", "Recall by range")
    ranges = np.hypot(analysis.labels.boxes[:, 0], analysis.labels.boxes[:, 1])
    borders = MaxNLocator(8, steps=[1, 2, 5, 10]).tick_values(0, ranges.max(initial=1))
    titles = [f"{low:g} to {high:g} m" for low, high in itertools.pairwise(borders)]
    yield _recall_table(analysis, np.digitize(ranges, borders[1:-1]), titles)

    counts = np.full(len(analysis.labels), -1)
    scans_read = 0
    for index in spread_over(len(frames.names), _COUNTED_FRAMES):
        rows = analysis.labels.frames == index
        if rows.any() and (points := frames.points(index)) is not None:
            with on_the_host():
                inside = points_in_boxes(
                    torch.tensor(points[:, :3]).double(), torch.tensor(analysis.labels.boxes[rows])
                )
            counts[rows] = inside.sum(1).numpy()
            scans_read += 1
    yield element("h2", "Recall by points in the box")
    yield element("p", f"This is over the {counted(scans_read, 'scan')} with labels that were read.")
    if scans_read:
        titles = ["none", *(f"{low} to {high - 1}" for low, high in itertools.pairwise(_POINT_BANDS[1:]))]
        yield _recall_table(analysis, np.digitize(counts, _POINT_BANDS) - 1, [*titles, f"{_POINT_BANDS[-1]} or more"])


def _recall_table(analysis: Analysis, bands: Array, titles: Sequence[str]) -> Element:
    """`bands: [L]` is each label's column, or -1 to leave it out."""
    is_found = analysis.is_found
    rows = []
    for name in analysis.class_names:
        is_of_class = analysis.labels.names == name
        cells: list[Content] = [name]
        for band in range(len(titles)):
            found = is_found[is_of_class & (bands == band)]
            if len(found):
                cells.append(shaded_cell(f"{found.mean():.0%} of {len(found):,}", 1 - found.mean(), is_good=False))
            else:
                cells.append("")
        rows.append(cells)
    return table(["class", *titles], rows)


def _suspects(analysis: Analysis, frames: EvaluatedFrames) -> Iterator[Element]:
    suspects = analysis.suspects()
    yield element("h2", "Labels to check")
    yield element(
        "p",
        f"The labels disagree with {counted(len(suspects), 'detection')} that the model is more sure of than of half "
        f"of its right ones. Another box means an IoU under {POOR_IOU}. At most the best {_MOST_SUSPECTS} are listed.",
    )
    label_names = analysis.matched_names
    rows = []
    for row, reason in suspects[:_MOST_SUSPECTS]:
        found = analysis.detections[row]
        place = "{:.1f}, {:.1f}".format(*found.boxes[0, :2])
        rows.append(
            [frames.names[found.frames[0]], place, found.names[0], f"{found.scores[0]:.2f}", reason, label_names[row]]
        )
    if rows:
        yield table(["frame", "x, y (m)", "detected", "score", "the labels have", "labelled as"], rows)


def _worst_frames(analysis: Analysis, frames: EvaluatedFrames) -> Iterator[Element]:
    mistakes = analysis.mistakes_by_frame(len(frames.names))
    worst = [index for index in np.argsort(-mistakes, kind="stable")[:_WORST_FRAMES].tolist() if mistakes[index]]
    yield element("h2", "The worst frames")
    if not worst:
        yield element("p", "No frame has a miss or a false detection.")
        return
    is_missed = np.isin(analysis.labels.names, analysis.class_names) & ~analysis.is_found
    labels = analysis.labels.replace(scores=None)
    kinds = {
        ("label", LABEL_COLOUR): labels[~is_missed],
        ("missed label", _MISSED_COLOUR): labels[is_missed],
        ("right detection", DETECTION_COLOUR): analysis.detections[analysis.is_right],
        ("wrong detection", _WRONG_COLOUR): analysis.detections[~analysis.is_right],
    }
    key = [
        element("span", element("b", " \N{BLACK SQUARE} ", style=f"color: {colour}"), name) for name, colour in kinds
    ]
    yield element("p", "Seen from above, with x up. Point at a box for its class. ", *key)
    for index in worst:
        points = frames.points(index)
        boxes = {colour: kind[kind.frames == index] for (_, colour), kind in kinds.items()}
        title = f"{frames.names[index]}: {counted(mistakes[index], 'mistake')}"
        yield frame_picture(title, np.zeros((0, 3)) if points is None else points, boxes)
