"""Camera images: JPEG and PNG files."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import numpy as np
from PIL import Image

from pcdet.errors import DataError
from pcdet.structures.geometry import Array

SUFFIXES = (".png", ".jpg", ".jpeg", ".PNG", ".JPG", ".JPEG")
MAX_PIXELS = 1 << 26


def find_image(folder: Path, name: str) -> Path:
    """The image of that name, whichever suffix it has. If there is none, the path is that of a missing PNG."""
    candidates = [folder / f"{name}{suffix}" for suffix in SUFFIXES]
    return next(filter(Path.exists, candidates), candidates[0])


def read_image(path: Path) -> Array:
    """Read an image as RGB uint8 `[H, W, 3]`. An EXIF orientation is not applied: a calibration is of the sensor.

    Raises:
        DataError: If it is missing, damaged or too large, or has more than 8 bits to a channel.
    """
    with _opened(path) as image:
        if image.mode.startswith(("I", "F")):  # Pillow would clip nearly all of it to white
            raise DataError("the image has more than 8 bits to a pixel", path=path, fix="save it with 8")
        return np.asarray(image.convert("RGB"))


def read_image_size(path: Path) -> tuple[int, int]:
    """Read an image's width and height from its header.

    Raises:
        DataError: If it is missing or too large, or its header is damaged.
    """
    with _opened(path) as image:
        return image.size


@contextmanager
def _opened(path: Path) -> Iterator[Image.Image]:
    too_large = DataError(f"the image has more than {MAX_PIXELS:,} pixels", path=path, fix="scale it down")
    try:
        with Image.open(path, formats=("JPEG", "PNG")) as image:
            if image.width * image.height > MAX_PIXELS:
                raise too_large
            yield image
    except FileNotFoundError:
        raise DataError("the image is missing", path=path, fix="restore it") from None
    except Image.DecompressionBombError:
        raise too_large from None
    except (OSError, SyntaxError, ValueError) as error:  # Pillow raises the last two for a broken PNG chunk
        raise DataError("the image is damaged, or is no JPEG or PNG", path=path, fix="restore it") from error
