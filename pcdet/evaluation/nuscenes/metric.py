"""The official nuScenes detection metric, in its CVPR 2019 settings: mAP, five error terms, and NDS."""

import math
from dataclasses import dataclass

import numpy as np

from pcdet.evaluation.matching import match_greedily, same_frame_pairs
from pcdet.io.nuscenes_boxes import BICYCLE_RACK, CLASSES, GlobalBoxes
from pcdet.structures.geometry import Array, headings, rotation_matrices, wrap_angle

DISTANCES = (0.5, 1.0, 2.0, 4.0)  # metres between centres, below which boxes match
ERRORS = ("trans_err", "scale_err", "orient_err", "vel_err", "attr_err")
_ERRORS_DISTANCE = 2.0
_REACH = dict(zip(CLASSES, (50, 50, 50, 50, 50, 40, 40, 40, 30, 30), strict=True))  # metres from the car
_UNSCORED = {"traffic_cone": ERRORS[2:], "barrier": ERRORS[3:]}
_RECALLS = np.linspace(0, 1, 101)
_FIRST_STEP, _LEAST_PRECISION = 11, 0.1  # recalls up to 0.1 do not count, nor does precision below it
_MAP_WEIGHT = 5


@dataclass(frozen=True)
class NuScenesReport:
    aps: Array  # [classes, DISTANCES], from 0 to 1
    errors: Array  # [classes, ERRORS]; NaN where a class has no such property

    def metrics(self) -> dict[str, float]:
        """Flat: `mAP`, `NDS`, `trans_err` and so on, `car/AP`, `car/AP_0.5m`, `car/trans_err`."""
        errors, mean_ap = np.nanmean(self.errors, axis=0), self.aps.mean()
        score = (_MAP_WEIGHT * mean_ap + (1 - errors).clip(min=0).sum()) / (_MAP_WEIGHT + len(ERRORS))
        figures = {"mAP": mean_ap, "NDS": score, **dict(zip(ERRORS, errors, strict=True))}
        keys = ("AP", *(f"AP_{distance}m" for distance in DISTANCES), *ERRORS)
        for name, row in zip(CLASSES, self._rows(), strict=True):
            figures |= {f"{name}/{key}": value for key, value in zip(keys, row, strict=True) if not np.isnan(value)}
        return {key: float(value) for key, value in figures.items()}

    def __str__(self) -> str:
        titles, rows = ("AP", *(f"{d} m" for d in DISTANCES), *(name[:-4] for name in ERRORS)), self._rows()
        lines = [f"{'':21}" + "".join(f"{title:>8}" for title in titles)]
        for name, row in zip((*CLASSES, "mean"), (*rows, np.nanmean(rows, axis=0)), strict=True):
            lines.append(f"{name:21}" + "".join(f"{value:8.3f}".replace("nan", "  -") for value in row))
        return "\n".join([*lines, "mAP {mAP:.4f}, NDS {NDS:.4f}".format_map(self.metrics())])

    def _rows(self) -> Array:
        return np.column_stack([self.aps.mean(1), self.aps, self.errors])


def evaluate_nuscenes(labels: GlobalBoxes, detections: GlobalBoxes, ego_positions: Array) -> NuScenesReport:
    """`ego_positions: [samples, 2 or more]` is where the car was. `labels` may include bicycle racks."""
    racks, labels = labels[labels.names == BICYCLE_RACK], labels[labels.scores != 0]
    aps, errors = np.zeros((len(CLASSES), len(DISTANCES))), np.ones((len(CLASSES), len(ERRORS)))
    for number, name in enumerate(CLASSES):
        truth, found = (_scored(boxes, name, ego_positions, racks) for boxes in (labels, detections))
        found = found[np.argsort(found.scores, kind="stable")[::-1]]
        detection, label = same_frame_pairs(found.samples, truth.samples)
        apart = np.linalg.norm(found.translation[detection, :2] - truth.translation[label, :2], axis=1)
        for column, distance in enumerate(DISTANCES):
            near = apart < distance
            matched = match_greedily(detection[near], label[near], -apart[near], len(found))
            if not (hit := matched >= 0).any():
                continue
            recall, precision = hit.cumsum() / len(truth), hit.cumsum() / np.arange(1, len(hit) + 1)
            gain = np.interp(_RECALLS, recall, precision, right=0)[_FIRST_STEP:] - _LEAST_PRECISION
            aps[number, column] = gain.clip(min=0).mean() / (1 - _LEAST_PRECISION)
            if distance == _ERRORS_DISTANCE:
                scores = np.interp(_RECALLS, recall, found.scores, right=0)
                each = _errors(truth[matched[hit]], found[hit], name)
                errors[number] = [_over_recalls(own, found.scores[hit], scores) for own in each]
        errors[number, np.isin(ERRORS, _UNSCORED.get(name, ()))] = np.nan
    return NuScenesReport(aps, errors)


def _scored(boxes: GlobalBoxes, name: str, ego_positions: Array, racks: GlobalBoxes) -> GlobalBoxes:
    """Those of the class that are within its reach, and not parked in a rack."""
    boxes = boxes[boxes.names == name]
    kept = np.linalg.norm(boxes.translation[:, :2] - ego_positions[boxes.samples, :2], axis=1) < _REACH[name]
    if name in ("bicycle", "motorcycle"):
        box, rack = same_frame_pairs(boxes.samples, racks.samples)
        offsets = boxes.translation[box] - racks.translation[rack]
        inside = np.abs(np.einsum("nji,nj->ni", rotation_matrices(racks.rotation)[rack], offsets))
        kept[box[(inside <= racks.size[rack][:, [1, 0, 2]] / 2).all(1)]] = False
    return boxes[kept]


def _errors(truth: GlobalBoxes, found: GlobalBoxes, name: str) -> list[Array]:
    """For each of ERRORS, that of each pair; NaN where the label has no answer."""
    shared = np.minimum(truth.size, found.size).prod(1)
    turn = headings(rotation_matrices(truth.rotation)) - headings(rotation_matrices(found.rotation))
    return [
        np.linalg.norm(truth.translation[:, :2] - found.translation[:, :2], axis=1),
        1 - shared / (truth.size.prod(1) + found.size.prod(1) - shared),
        np.abs(wrap_angle(turn, period=math.pi if name == "barrier" else 2 * math.pi)),
        np.linalg.norm(truth.velocity - found.velocity, axis=1),
        np.where(truth.attributes == "", np.nan, truth.attributes != found.attributes),
    ]


def _over_recalls(errors: Array, scores: Array, score_at_recall: Array) -> float:
    """The running mean of `errors`, which are sorted by falling `scores`, averaged over the recalls reached."""
    known, last = ~np.isnan(errors), np.flatnonzero(score_at_recall).max(initial=0)
    if last < _FIRST_STEP or not known.any():
        return 1.0
    running = np.nancumsum(errors) / known.cumsum().clip(min=1)
    return float(np.interp(score_at_recall[_FIRST_STEP : last + 1], scores[::-1], running[::-1]).mean())
