"""From a result file of nuScenes' detection benchmark to one of its tracking benchmark."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np

from pcdet.datasets.nuscenes.tables import TableReader
from pcdet.errors import DataError
from pcdet.inference.tracking.recording import DetectedRecording
from pcdet.io.nuscenes_boxes import MAX_BOXES, TRACKED_CLASSES, GlobalBoxes, read_results, write_results
from pcdet.structures import Boxes
from pcdet.structures.geometry import Array, headings, quaternions, rotation_matrices, turns_about_z

THRESHOLD = 0.1  # low, since the benchmark sweeps its own thresholds over the tracks

_MICROSECONDS = 1e6


class NuScenesResults:
    """A detector's results, scene by scene.

    Args:
        path: The result file.
        tables: The folder with `sample.json`, which gives the samples' scenes and times.

    Attributes:
        recordings: One for each scene, in the global frame, with the seven classes that are tracked.

    Raises:
        DataError: If a file is malformed, or the table lacks a sample.
    """

    def __init__(self, path: Path, tables: Path) -> None:
        self._tokens, found = read_results(path)
        found = found[np.isin(found.names, TRACKED_CLASSES)]
        self._scenes = []
        self.recordings = []
        for samples, times in _scenes_of(self._tokens, tables):
            self._scenes.append(samples)
            self.recordings.append(_recording(found, samples, times))

    def write(self, path: Path, tracked: Sequence[Boxes[Array]]) -> None:
        """Write the submission, from the boxes of each of `recordings` with their `track_ids`."""
        parts = [
            objects.replace(samples=samples[objects.frames], scenes=np.full(len(objects), scene))
            for scene, (samples, objects) in enumerate(zip(self._scenes, tracked, strict=True))
        ]
        objects = Boxes.concatenate(parts)
        objects = objects[np.lexsort([-objects.scores, objects.samples])]
        place_in_sample = np.arange(len(objects)) - np.searchsorted(objects.samples, objects.samples)
        objects = objects[place_in_sample < MAX_BOXES]  # filling gaps adds boxes

        boxes = objects.boxes
        rotation = quaternions(turns_about_z(boxes[:, 6]))
        no_attributes = np.full(len(boxes), "")
        size = boxes[:, [4, 3, 5]]
        result = GlobalBoxes(
            objects.samples, objects.names, boxes[:, :3], size, rotation, boxes[:, 7:], no_attributes, objects.scores
        )
        track_ids = [f"{scene}-{track}" for scene, track in zip(objects.scenes, objects.track_ids, strict=True)]
        write_results(path, self._tokens, result, np.array(track_ids, str))


def _scenes_of(tokens: Sequence[str], tables: Path) -> Iterator[tuple[Array, Array]]:
    """For each scene, the positions of its samples among the tokens, in order of time, and their times in seconds."""
    reader = TableReader(tables)
    table = reader.read("sample")
    unknown = [token for token in tokens if token not in table]
    if unknown or not tokens:
        problem = f"it has {len(tokens) - len(unknown)} of the results' {len(tokens)} samples"
        raise DataError(problem, path=tables / "sample.json", fix="give the tables that the results were made for")
    by_scene = defaultdict(list)
    with reader.expecting_whole_tables():
        for position, token in enumerate(tokens):
            by_scene[table[token]["scene_token"]].append((int(table[token]["timestamp"]), position))
    for entries in by_scene.values():
        stamps, samples = np.array(sorted(entries)).T
        yield samples, (stamps - stamps[0]) / _MICROSECONDS


def _recording(found: GlobalBoxes, samples: Array, times: Array) -> DetectedRecording:
    starts = np.searchsorted(found.samples, samples, "left")
    ends = np.searchsorted(found.samples, samples, "right")
    found = found[np.concatenate(list(map(np.arange, starts, ends)))]
    heading = headings(rotation_matrices(found.rotation))
    boxes = np.column_stack([found.translation, found.size[:, [1, 0, 2]], heading, found.velocity])
    frames = np.arange(len(samples)).repeat(ends - starts)
    objects = Boxes(boxes, frames=frames, names=found.names, scores=found.scores)
    return DetectedRecording(objects, times, np.tile(np.eye(4), (len(samples), 1, 1)))
