"""Frames to look at, with their labels and a model's detections, for `pcdet show`."""

import itertools
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from pcdet.checks.subsampling import spread_over
from pcdet.console import log
from pcdet.datasets import Source
from pcdet.datasets.custom.cameras import cameras_beside
from pcdet.datasets.custom.project import Frame, read_project
from pcdet.errors import DataError, nearest
from pcdet.inference.predictor import Predictor, Threshold
from pcdet.inference.scan_sequences import Scan, ScanSequence
from pcdet.inference.sequence_detection import MountingSource, detect_in, mounted_for, read_scan
from pcdet.inference.writers import find_scans
from pcdet.io.ros.clouds import cloud_from_message
from pcdet.io.scans import FieldNames, read_cloud
from pcdet.structures import Boxes, Camera
from pcdet.visualization.view import NO_BOXES, View


class ViewOptions(NamedTuple):
    """Which frames to show, and with whose detections.

    Attributes:
        frames: The frames' names, or None for an even spread.
        max_frames: How many to show, if none are named.
        predictor: The model, or None for labels alone.
        threshold: The lowest score to show.
    """

    frames: Sequence[str] | None
    max_frames: int
    predictor: Predictor | None
    threshold: Threshold

    def indices_among(self, frame_ids: list[str]) -> list[int]:
        """The positions of the frames to show. Raises a `DataError` if a named frame is not there."""
        if not self.frames:
            return spread_over(len(frame_ids), self.max_frames)
        for name in self.frames:
            if name not in frame_ids:
                example = nearest(name, frame_ids) or frame_ids[0]
                raise DataError(f"there is no frame {name}", fix=f"name one like {example}")
        return [frame_ids.index(name) for name in self.frames]


def views_of_files(
    paths: Sequence[Path], options: ViewOptions, columns: int | None, fields: FieldNames
) -> Iterator[View]:
    """Scans in their files' own coordinates. A single folder's labels are shown too, as they are stored.

    Args:
        paths: Scans, or folders of them.
        options: What to show.
        columns: How many values a point has in a `.bin` file, where no predictor decides that.
        fields: The names of the scans' columns, likewise.
    """
    if len(paths) == 1 and paths[0].is_dir():
        project = read_project(paths[0])
        for doubt in project.doubts:
            log.warning(str(doubt))
        frames = project.frames
    else:
        frames = [Frame(name, scan, label_file=None, readings={}) for name, scan in find_scans(paths).items()]

    for index in options.indices_among([frame.frame_id for frame in frames]):
        frame = frames[index]
        labels = NO_BOXES
        if frame.labels is not None:
            labels = Boxes(frame.labels.boxes, names=frame.labels.names)
        scan = Scan(index, frame.frame_id, frame.scan)
        yield _view_of(scan, options, columns, fields)._replace(labels=labels)


def views_of_sequences(
    sequences: Sequence[ScanSequence],
    options: ViewOptions,
    columns: int | None,
    fields: FieldNames,
    mounting: MountingSource,
) -> Iterator[View]:
    """As `views_of_files`, for scans among which are recordings. Those are streamed, and have no labels."""
    names = [name for sequence in sequences for name in sequence.paths]
    chosen = {names[index] for index in options.indices_among(names)}
    for sequence in sequences:
        wanted = {number for number, name in enumerate(sequence.paths) if name in chosen}
        if not wanted:
            continue
        mounted = options
        if options.predictor is not None:
            mounted = options._replace(predictor=mounted_for(options.predictor, sequence, mounting))
        for scan in itertools.islice(sequence.scans(wanted), len(wanted)):
            yield _view_of(scan, mounted, columns, fields)


def _view_of(scan: Scan, options: ViewOptions, columns: int | None, fields: FieldNames) -> View:
    detections = NO_BOXES
    if options.predictor is not None:
        cloud = read_scan(options.predictor, scan)
        detections = Boxes.of(detect_in(options.predictor, scan, options.threshold))
    elif scan.message is not None:
        cloud = cloud_from_message(scan.message, fields, scan.path)
    else:
        cloud = read_cloud(scan.path, columns, fields)
    cameras = _cameras_with_images(scan.path) if scan.message is None else []
    return View(scan.name, cloud.xyz, NO_BOXES, detections, cameras)


def _cameras_with_images(scan: Path) -> list[Camera]:
    """A calibration that cannot be read does not keep the scan from being shown."""
    try:
        cameras = cameras_beside(scan)
    except DataError as error:
        log.warning(str(error))
        return []
    return [camera for camera in cameras if isinstance(camera.image, Path) and camera.image.is_file()]


def views_of_source(source: Source, options: ViewOptions) -> Iterator[View]:
    """A data set's frames as the model sees them."""
    for index in options.indices_among(source.frame_ids):
        scene = source.load(index)
        detections = NO_BOXES
        if options.predictor is not None:
            detections = Boxes.of(
                options.predictor.detect(scene.points, None, options.threshold, cameras=scene.cameras)
            )
        yield View(scene.frame_id, scene.points, Boxes(scene.boxes, names=scene.names), detections, scene.cameras)
