import numpy as np
from PIL import Image
from PIL.ImageColor import getrgb

from pcdet.structures import Boxes
from pcdet.visualization.birds_eye import draw_views
from pcdet.visualization.view import DETECTION_COLOUR, LABEL_COLOUR, View


def car_at(x, y, **fields):
    return Boxes(np.array([[x, y, 0, 4, 2, 1.5, 0]]), names=np.array(["car"]), **fields)


def median_pixel(picture, colour):
    """The row and the column."""
    return np.median(np.argwhere((picture == getrgb(colour)).all(-1)), axis=0)


def test_forward_is_up_and_left_is_left(tmp_path):
    ahead_and_left = car_at(12, 10)
    behind_and_right = car_at(-2, -10, scores=np.array([0.9]))
    view = View("a frame", np.full((1, 3), np.nan), labels=ahead_and_left, detections=behind_and_right)
    draw_views([view], [-20, -20, -2, 20, 20, 2], "", tmp_path / "a.png")

    picture = np.asarray(Image.open(tmp_path / "a.png").convert("RGB"))
    from_above = picture[: int(0.7 * len(picture))]  # without the legend and the side view
    label_row, label_column = median_pixel(from_above, LABEL_COLOUR)
    detection_row, detection_column = median_pixel(from_above, DETECTION_COLOUR)
    assert label_row < detection_row
    assert label_column < picture.shape[1] / 2 < detection_column
