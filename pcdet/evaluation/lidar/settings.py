"""The thresholds of the metric in the LiDAR frame."""

from collections.abc import Sequence
from typing import Annotated, Literal

from pydantic import Field, NonNegativeFloat, PositiveFloat, field_validator

from pcdet.config.settings import Settings
from pcdet.errors import ConfigError

Iou = Annotated[float, Field(gt=0, le=1)]

# The three kinds of matching, each with the field that holds its thresholds.
_THRESHOLD_FIELDS = {"bev": "iou_bev", "3d": "iou_3d", "distance": "distance"}
KINDS = tuple(_THRESHOLD_FIELDS)


class LidarMetric(Settings):
    """The EVALUATION block, which sets the metric in the LiDAR frame.

    A threshold is one number, or a mapping with one for each class that differs from the default. In Python the keys
    may be in lower case too: `LidarMetric(iou_bev={"car": 0.7})`.
    """

    model_config = Settings.model_config | {"populate_by_name": True}

    iou_bev: Iou | dict[str, Iou] = 0.5
    """The IoU seen from above that a match must reach, for all classes or by class."""

    iou_3d: Iou | dict[str, Iou] = 0.5
    """The 3D IoU that a match must reach, for all classes or by class."""

    distance: PositiveFloat | dict[str, PositiveFloat] = 1.0
    """How far apart the centres of a match may be in x and y, in metres, for all classes or by class."""

    headline: Literal["bev", "3d", "distance"] = "bev"
    """Which of the three kinds of matching gives `mAP`, and so picks the best checkpoint."""

    range_bands: tuple[NonNegativeFloat, ...] = ()
    """Distances from the origin in metres, where one band ends and the next begins. Each band gets APs of its own."""

    @field_validator("range_bands")
    @classmethod
    def _sort_borders(cls, borders: tuple[float, ...]) -> tuple[float, ...]:
        return tuple(sorted(set(borders) - {0}))

    def threshold(self, kind: str, name: str) -> float:
        """Look up one class's threshold.

        Args:
            kind: `bev`, `3d` or `distance`.
            name: The class.

        Returns:
            An IoU, or a distance in metres.
        """
        field = _THRESHOLD_FIELDS[kind]
        thresholds = getattr(self, field)
        if isinstance(thresholds, dict):
            default = type(self).model_fields[field].default
            return thresholds.get(name, default)
        return thresholds

    def check_classes(self, class_names: Sequence[str]) -> None:
        """Make sure that no threshold is given for a misspelt class.

        Args:
            class_names: The classes that are scored.

        Raises:
            ConfigError: If a threshold names another.
        """
        for field in _THRESHOLD_FIELDS.values():
            thresholds = getattr(self, field)
            if not isinstance(thresholds, dict):
                continue
            unknown = thresholds.keys() - set(class_names)
            if unknown:
                raise ConfigError(f"EVALUATION.{field.upper()} names {min(unknown)}", fix="use only CLASS_NAMES")
