"""What a folder of scans and labels is like: all that a config says about the data itself."""

import math
import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from pcdet.checks.label_conventions import MEANINGS, better_reading, changed_flags, count_readings
from pcdet.checks.scan_profile import spread_over
from pcdet.console import log
from pcdet.datasets.cache.parallel import in_parallel
from pcdet.datasets.custom.conventions import LabelSettings, ScanSettings
from pcdet.datasets.custom.project import Frame, Project, read_project
from pcdet.datasets.custom.splits import Span, list_file, split_frames
from pcdet.datasets.scene import finite_points
from pcdet.errors import DataError, first_few, raise_together
from pcdet.io.labels.boxes import Labels, name_key
from pcdet.io.scans import Cloud, read_cloud
from pcdet.structures.geometry import Array

_STUDIED_SCANS, _KEPT_POINTS = 60, 300_000  # the second of each
_USUAL_TOPS = (1, 100, 255, 1023, 4095, 65535)  # of sensors' intensities
_HELD_OUT_FOLDER = re.compile(r"(^|/)(val|valid|validation|test|testing)/", re.IGNORECASE)


@dataclass(frozen=True)
class DataFacts:
    project: Project
    class_counts: dict[str, int]  # in the training frames
    training_frames: int
    split: dict[str, Any]  # these three hold keys of DATA_CONFIG, of SCANS and of LABELS
    scans: dict[str, Any]
    labels: dict[str, Any]
    has_intensity: bool
    camera_view_only: bool
    boxes: Array  # [N, 7]: labels of the classes, in the model's frame
    names: Array  # [N] str
    clouds: list[Array]  # [P, 3] float32 each: some scans, in that frame


def study(root: Path, classes: Sequence[str] | None, columns: int | None) -> DataFacts:
    project = read_project(root)
    if not any(len(_labels(frame).names) for frame in project.labelled):
        fix = (
            "put a label file for each scan in labels/, beside the scans' folder (docs/custom-data.md has the layouts)"
        )
        raise DataError(f"{len(project.frames)} scans were found, but no labels", path=root, fix=fix)
    split, training = _split(project)
    spelling, counts = _classes(project, training, classes)
    log.info(f"{len(project.frames)} scans, {len(project.labelled)} of them with {project.tool} labels")
    log.info(f"Classes: {', '.join(f'{name} ({count})' for name, count in counts.items())}")

    studied = [project.labelled[index] for index in spread_over(len(project.labelled), _STUDIED_SCANS)]
    columns = columns or _bin_columns(studied)
    frames, clouds = _read_scans(studied, columns)
    centres = np.array([ScanSettings(ORIGIN="each_scan").origin_of(cloud) for cloud in clouds])  # type: ignore[call-arg]
    convention = _convention(frames, clouds, centres)
    origin = _origin(project, clouds, centres, convention)

    origins = dict(zip((frame.frame_id for frame in frames), centres, strict=True)) if origin == "each_scan" else None
    boxes, names = [], []
    for frame in frames if origins else project.labelled:
        shift = np.pad(origins[frame.frame_id] if origins else np.array(origin, float), (0, 4))
        boxes.append(convention.decode(_labels(frame).boxes) - shift)
        names += [spelling[name_key(name)] for name in _labels(frame).names]
    if not (wanted := np.isin(names, list(counts))).any():
        raise DataError("the scans that were sampled have no label of the classes", path=root, fix="name more classes")
    in_view = all(_labels_are_in_view(frame) for frame in project.labelled)
    placed = [
        (
            (cloud.xyz[frame.camera.sees(cloud.xyz)] if in_view and frame.camera else cloud.xyz)
            - (centre if origins else np.array(origin))
        )
        for frame, cloud, centre in zip(frames, clouds, centres, strict=True)
    ]
    intensity = _intensity_range(clouds)
    scans = {"COLUMNS": columns, "INTENSITY_RANGE": intensity, "ORIGIN": origin}
    labels = changed_flags(LabelSettings(), convention) | {
        "IGNORE": [own for own in spelling.values() if own not in counts]
    }
    return DataFacts(
        project,
        counts,
        len(training),
        split,
        scans={key: value for key, value in scans.items() if value},
        labels={key: value for key, value in labels.items() if value},
        has_intensity=intensity is not None,
        camera_view_only=in_view,
        boxes=np.concatenate(boxes)[wanted],
        names=np.array(names)[wanted],
        clouds=[own.astype(np.float32) for own in placed],
    )


def _labels(frame: Frame) -> Labels:
    assert frame.labels is not None
    return frame.labels


def _split(project: Project) -> tuple[dict[str, Any], list[Frame]]:
    """The keys that say it, and the training frames."""
    if all(list_file(project.root, name).is_file() for name in ("train", "val")):
        return {}, [frame for frame in split_frames(project, "train", None) if frame.labels is not None]
    if len(project.labelled) == 1:
        log.warning("Only one scan is labelled, so it is validated on too. Its AP will say nothing about new scans.")
        return {"DATA_SPLIT": {"train": "all", "test": "all"}}, project.labelled
    spans = _held_out([frame.frame_id for frame in project.labelled])
    return {"HELD_OUT": spans}, split_frames(project, "train", spans)


def _held_out(names: list[str]) -> list[Span]:
    """Neighbouring frames are nearly copies, so whole stretches are held out: recordings, if there are enough."""
    held = np.array([_HELD_OUT_FOLDER.search(name) is not None for name in names])
    recordings = np.array([name.rpartition("/")[0] for name in names])
    if held.all() or not held.any():
        place, distinct = (np.arange(len(names)) + 1) / len(names), list(dict.fromkeys(recordings.tolist()))
        held = place > 0.8 if len(names) < 100 else (place > 0.9) | ((place > 0.4) & (place <= 0.5))
        if len(distinct) >= 5 and (whole := np.isin(recordings, distinct[4::5])).mean() < 0.4:
            held = whole
    edges = np.flatnonzero(np.diff(held, prepend=False, append=False)).reshape(-1, 2)
    return [(names[first], names[end - 1]) for first, end in edges]


def _classes(
    project: Project, training: list[Frame], wanted: Sequence[str] | None
) -> tuple[dict[str, str], dict[str, int]]:
    """The commonest spelling of every name by its key, and the classes with their counts in training."""
    spelling: dict[str, str] = {}
    for name, _ in Counter(name for frame in project.labelled for name in _labels(frame).names.tolist()).most_common():
        spelling.setdefault(name_key(name), name)
    counts = dict(
        Counter(spelling[name_key(name)] for frame in training for name in _labels(frame).names).most_common()
    )
    if absent := [name for name in wanted or () if spelling.get(name_key(name)) not in counts]:
        raise DataError(
            f"no training label is a {absent[0]}", path=project.root, fix=f"choose from {first_few(list(counts), 20)}"
        )
    if not counts:
        raise DataError("the training frames have no labels", path=project.root, fix="label more frames")
    if not wanted and (untrained := [name for name in spelling.values() if name not in counts]):
        log.warning(f"Left out, because only held-out frames have them: {first_few(untrained, 8)}")
    chosen = [spelling[name_key(name)] for name in wanted] if wanted else counts
    return spelling, {name: counts[name] for name in chosen}


def _bin_columns(frames: list[Frame]) -> int | None:
    """What most files suggest."""
    votes = Counter[int]()
    for scan in [frame.scan for frame in frames if frame.scan.suffix.lower() == ".bin"][:9]:
        try:
            votes[3 + len(read_cloud(scan).fields)] += 1
        except DataError:
            continue
    return votes.most_common(1)[0][0] if votes else None


def _read_scans(frames: list[Frame], columns: int | None) -> tuple[list[Frame], list[Cloud]]:
    """Those that are readable and not empty, thinned, with only their finite points and their intensity."""

    def read(frame: Frame) -> Cloud | DataError:
        try:
            cloud = read_cloud(frame.scan, columns)
        except DataError as error:
            return error
        rows = np.flatnonzero(np.isfinite(cloud.xyz).all(1))
        if len(rows := rows[:: 1 + len(rows) // _KEPT_POINTS]) == 0:
            return DataError("the scan has no finite point", path=frame.scan, fix="export it again")
        return Cloud(cloud.xyz[rows], {key: own[rows] for key, own in cloud.fields.items() if key == "intensity"})

    results = list(in_parallel(read, frames, "Reading scans"))
    if len(errors := [own for own in results if isinstance(own, DataError)]) * 2 > len(results):
        raise_together(errors)
    for error in errors[:3]:
        log.warning(str(error))
    kept = [(frame, own) for frame, own in zip(frames, results, strict=True) if isinstance(own, Cloud)]
    return [frame for frame, _ in kept], [cloud for _, cloud in kept]


def _convention(frames: list[Frame], clouds: list[Cloud], centres: Array) -> LabelSettings:
    counts = [
        count_readings((cloud.xyz - centre).astype(np.float32), _labels(frame).boxes[:100] - np.pad(centre, (0, 4)))
        for frame, cloud, centre in zip(frames, clouds, centres, strict=True)
    ]
    if (verdict := better_reading(counts, LabelSettings())) is None:
        return LabelSettings()
    meanings = " and ".join(MEANINGS[key] for key in changed_flags(LabelSettings(), verdict.reading))
    log.info(f"The labels fit best if {meanings}: {verdict.fit:.0%} of their points, not {verdict.fit_before:.0%}")
    return verdict.reading


def _origin(project: Project, clouds: list[Cloud], centres: Array, convention: LabelSettings) -> Any:
    """The sensor, if the scans lie around it; else their common middle; else each one's own. z is the ground."""
    reach = float(
        np.median([np.ptp(np.quantile(own.xyz[:, :2], [0.01, 0.99], axis=0), axis=0).max() for own in clouds])
    )
    middle = np.median(centres, axis=0)
    is_near = np.linalg.norm(centres[:, :2], axis=1).max() < 2 * reach
    if not is_near and np.ptp(centres[:, :2], axis=0).max() > reach / 2:
        return "each_scan"
    boxes = convention.decode(np.concatenate([_labels(frame).boxes for frame in project.labelled]))
    ground = round(float(np.median(boxes[:, 2] - boxes[:, 5] / 2)), 2)
    return [0, 0, ground] if is_near else [round(float(middle[0]), 1), round(float(middle[1]), 1), ground]


def _labels_are_in_view(frame: Frame) -> bool:
    """Or at its edge, as an object that is cut off can be."""
    boxes = _labels(frame).boxes
    if frame.camera is None:
        return False
    ahead = boxes[:, :3] @ frame.camera.camera_from_lidar[2, :3] > 0
    return bool(
        (ahead & (np.diff(frame.camera.objects(boxes, _labels(frame).names, boxes[:, 0]).bbox[:, ::2])[:, 0] > 0)).all()
    )


def _intensity_range(clouds: list[Cloud]) -> list[float] | None:
    """None if there is no intensity, or it never varies."""
    values = [own.fields["intensity"][:: 1 + len(own) // 20_000].astype(float) for own in clouds if own.fields]
    if 2 * len(values) <= len(clouds) or len(pooled := finite_points(np.concatenate(values)[:, None])) == 0:
        return None
    low, high = np.quantile(pooled, [0.001, 0.999]).tolist()
    if high <= low:
        return None
    if low >= 0 and (usual := [top for top in _USUAL_TOPS if top / 2 <= high <= top]) and low < high / 2:
        return [0, usual[0]]
    digits = 2 - math.floor(math.log10(high - low))
    return [round(low, digits), round(high, digits)]
