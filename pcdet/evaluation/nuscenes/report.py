"""The results of the nuScenes metric, as figures and as a table."""

from dataclasses import dataclass

import numpy as np

from pcdet.io.nuscenes_boxes import CLASSES
from pcdet.structures.geometry import Array

DISTANCES = (0.5, 1.0, 2.0, 4.0)  # metres between centres, below which boxes match
ERRORS = ("trans_err", "scale_err", "orient_err", "vel_err", "attr_err")
_MAP_WEIGHT = 5  # in NDS, where each error term weighs 1


@dataclass(frozen=True)
class NuScenesReport:
    """What `evaluate_nuscenes` returns. `str(report)` is the table.

    Attributes:
        aps: `[10 classes, 4 distances]`, from 0 to 1.
        errors: `[10 classes, 5 terms]`, the true positives' errors in translation (metres), scale (1 - IoU),
            orientation (radians), velocity (metres per second) and attribute (1 - accuracy). NaN where a class has no
            such property.
    """

    aps: Array
    errors: Array

    def metrics(self) -> dict[str, float]:
        """Every figure under a flat key: `mAP`, `NDS`, `trans_err`, `car/AP`, `car/AP_0.5m`, `car/trans_err`."""
        mean_ap = self.aps.mean()
        mean_errors = np.nanmean(self.errors, axis=0)
        error_scores = (1 - mean_errors).clip(min=0)
        detection_score = (_MAP_WEIGHT * mean_ap + error_scores.sum()) / (_MAP_WEIGHT + len(ERRORS))

        metrics = {"mAP": float(mean_ap), "NDS": float(detection_score)}
        for term, error in zip(ERRORS, mean_errors, strict=True):
            metrics[term] = float(error)

        distance_keys = [f"AP_{distance}m" for distance in DISTANCES]
        keys = ["AP", *distance_keys, *ERRORS]
        for name, row in zip(CLASSES, self._rows(), strict=True):
            for key, value in zip(keys, row, strict=True):
                if not np.isnan(value):
                    metrics[f"{name}/{key}"] = float(value)
        return metrics

    def __str__(self) -> str:
        titles = ["AP"]
        titles += [f"{distance} m" for distance in DISTANCES]
        titles += [term.removesuffix("_err") for term in ERRORS]
        lines = [f"{'':21}" + "".join(f"{title:>8}" for title in titles)]

        rows = self._rows()
        for name, row in zip(CLASSES, rows, strict=True):
            lines.append(_format_row(name, row))
        lines.append(_format_row("mean", np.nanmean(rows, axis=0)))

        metrics = self.metrics()
        lines.append(f"mAP {metrics['mAP']:.4f}, NDS {metrics['NDS']:.4f}")
        return "\n".join(lines)

    def _rows(self) -> Array:
        """`[10 classes, 10]`: the mean AP, the AP at each distance, and the errors."""
        return np.column_stack([self.aps.mean(1), self.aps, self.errors])


def _format_row(title: str, values: Array) -> str:
    cells = [f"{value:8.3f}".replace("nan", "  -") for value in values]
    return f"{title:21}" + "".join(cells)
