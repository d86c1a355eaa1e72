"""Frames in Rerun's viewer."""

from collections.abc import Iterable
from pathlib import Path

import numpy as np
from PIL.ImageColor import getrgb

from pcdet.errors import PcdetError, import_extra
from pcdet.structures.geometry import quaternions, turns_about_z
from pcdet.visualization.birds_eye import DETECTION_COLOUR, LABEL_COLOUR, View, captions


def record_views(views: Iterable[View], path: Path | None) -> None:
    """Save an `.rrd` file, or without `path` open the viewer. Each frame is a step in time."""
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
        xyz = view.points[np.isfinite(view.points[:, :3]).all(1), :3]
        origin = np.median(xyz, axis=0).round(-3) if len(xyz) else np.zeros(3)  # the viewer works in float32
        recording.set_time("frame", sequence=number)
        recording.log("frame", rerun.TextDocument(view.title))
        recording.log("scene/points", rerun.Points3D(xyz - origin, colors=(154, 165, 177)))
        for name, found, colour in (
            ("labels", view.labels, LABEL_COLOUR),
            ("detections", view.detections, DETECTION_COLOUR),
        ):
            boxes, turns = found.boxes, quaternions(turns_about_z(found.boxes[:, 6]))[:, [1, 2, 3, 0]]
            shapes = {"centers": boxes[:, :3] - origin, "sizes": boxes[:, 3:6], "quaternions": turns}
            recording.log(f"scene/{name}", rerun.Boxes3D(**shapes, labels=captions(found), colors=getrgb(colour)))
    recording.disconnect()
