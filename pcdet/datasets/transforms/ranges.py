"""The types of the settings that several augmentations share."""

from typing import Annotated

from pydantic import AfterValidator, BeforeValidator, Field, PositiveFloat


def _ordered(bounds: tuple[float, float]) -> tuple[float, float]:
    if bounds[0] > bounds[1]:
        raise ValueError("give the lower end first")
    return bounds


def _about_zero(value: object) -> object:
    """One number stands for the range from its negative to itself."""
    if isinstance(value, int | float):
        return -value, value
    return value


Share = Annotated[float, Field(ge=0, le=1)]
ShareRange = Annotated[tuple[Share, Share], AfterValidator(_ordered)]
DistanceRange = Annotated[tuple[float, float], AfterValidator(_ordered)]
AngleRange = Annotated[tuple[float, float], BeforeValidator(_about_zero), AfterValidator(_ordered)]
ScaleRange = Annotated[tuple[PositiveFloat, PositiveFloat], AfterValidator(_ordered)]
