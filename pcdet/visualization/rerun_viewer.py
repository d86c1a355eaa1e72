"""Frames in Rerun's 3D viewer, which is an optional extra."""

from collections.abc import Iterable
from pathlib import Path
from types import ModuleType

import numpy as np
from PIL.ImageColor import getrgb

from pcdet.errors import PcdetError, import_extra
from pcdet.structures import Boxes
from pcdet.structures.geometry import Array, quaternions, turns_about_z
from pcdet.visualization.view import DETECTION_COLOUR, LABEL_COLOUR, POINT_COLOUR, View, captions, printable


def record_views(views: Iterable[View], path: Path | None) -> None:
    """Send frames to Rerun, each as a step in time.

    Args:
        views: The frames.
        path: The `.rrd` file to save. None opens the viewer.

    Raises:
        PcdetError: If Rerun is not installed, or cannot start.
    """
    rerun = import_extra("rerun", "viewer", "the 3D viewer")
    recording = rerun.RecordingStream("pcdet")
    try:
        if path is None:
            recording.spawn()
        else:
            path.parent.mkdir(parents=True, exist_ok=True)
            recording.save(path)
    except (OSError, RuntimeError) as error:
        fix = "without a display, write a file that you may write to with --rrd"
        raise PcdetError(f"Rerun cannot start ({error})", path=path, fix=fix) from error

    recording.log("scene", rerun.ViewCoordinates.RIGHT_HAND_Z_UP, static=True)
    for number, view in enumerate(views):
        xyz = view.finite_xyz()
        origin = _nearest_kilometre(xyz)
        recording.set_time("frame", sequence=number)
        recording.log("frame", rerun.TextDocument(printable(view.title)))
        recording.log("scene/points", rerun.Points3D(xyz - origin, colors=getrgb(POINT_COLOUR)))
        recording.log("scene/labels", _rerun_boxes(rerun, view.labels, origin, LABEL_COLOUR))
        recording.log("scene/detections", _rerun_boxes(rerun, view.detections, origin, DETECTION_COLOUR))
    recording.disconnect()


def _nearest_kilometre(xyz: Array) -> Array:
    """An origin near the points. The viewer works in float32, where survey coordinates would lose their detail."""
    if len(xyz) == 0:
        return np.zeros(3)
    return np.median(xyz, axis=0).round(-3)


def _rerun_boxes(rerun: ModuleType, boxes: Boxes[Array], origin: Array, colour: str) -> object:
    rotations = quaternions(turns_about_z(boxes.boxes[:, 6]))
    return rerun.Boxes3D(
        centers=boxes.boxes[:, :3] - origin,
        sizes=boxes.boxes[:, 3:6],
        quaternions=rotations[:, [1, 2, 3, 0]],  # Rerun takes w last
        labels=captions(boxes),
        colors=getrgb(colour),
    )
