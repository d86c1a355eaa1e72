"""Resizes, mirrors and rotates a camera's image. Each gives a new camera, whose matrix fits its new image."""

import math

import numpy as np
from numpy.random import Generator
from PIL import Image

from pcdet.datasets.cameras.settings import ImageSettings
from pcdet.structures import Camera


def fitted(camera: Camera, settings: ImageSettings, rng: Generator | None) -> Camera:
    """Bring an image to FINAL_DIM. With `rng`, as in training, the factor and the crop's left edge are drawn."""
    image = _picture(camera)
    final_height, final_width = settings.final_dim
    covering = max(final_width / image.width, final_height / image.height) * (1 + 1e-9)  # sizes are rounded down
    if rng is None:
        factor = float(np.mean(settings.resize_lim_test or covering))
    else:
        factor = rng.uniform(*settings.resize_lim_train or (covering, covering))

    spare_columns = max(0, int(image.width * factor) - final_width)
    left = spare_columns // 2
    if rng is not None:
        left = int(rng.uniform(0, spare_columns))
    return resized(camera, factor, left, settings)


def resized(camera: Camera, factor: float, left: int, settings: ImageSettings) -> Camera:
    """Resize by `factor`, and crop FINAL_DIM from column `left` on and at the bottom, so that it is sky that goes."""
    image = _picture(camera)
    final_height, final_width = settings.final_dim
    size = (max(1, int(image.width * factor)), max(1, int(image.height * factor)))
    top = size[1] - final_height
    cropped = Image.new("RGB", (final_width, final_height), settings.fill)
    cropped.paste(image.resize(size, Image.Resampling[settings.filter.upper()]), (-left, -top))
    new_from_old = np.array([[factor, 0, -left], [0, factor, -top], [0, 0, 1]])
    return camera.warped(np.asarray(cropped), new_from_old)


def mirrored(camera: Camera) -> Camera:
    """Swap left and right."""
    image = _picture(camera).transpose(Image.Transpose.FLIP_LEFT_RIGHT)
    new_from_old = np.array([[-1.0, 0, image.width], [0, 1, 0], [0, 0, 1]])
    return camera.warped(np.asarray(image), new_from_old)


def rotated(camera: Camera, degrees: float) -> Camera:
    """Turn the image about its centre, counter-clockwise as it is seen. Its corners become black."""
    image = _picture(camera).rotate(degrees, Image.Resampling.NEAREST)
    cos = math.cos(math.radians(degrees))
    sin = math.sin(math.radians(degrees))
    centre = np.array(image.size) / 2
    new_from_old = np.array([[cos, sin, 0], [-sin, cos, 0], [0, 0, 1]])
    new_from_old[:2, 2] = centre - new_from_old[:2, :2] @ centre
    return camera.warped(np.asarray(image), new_from_old)


def _picture(camera: Camera) -> Image.Image:
    assert isinstance(camera.image, np.ndarray)
    return Image.fromarray(camera.image)
