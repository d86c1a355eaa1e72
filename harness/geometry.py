"""Boxes through shapely, which shares no code with pcdet."""

import numpy as np
from shapely import affinity, box


def polygon(row):
    """The footprint of one box."""
    x, y, _, length, width, _, heading = map(float, row[:7])
    centred = box(-length / 2, -width / 2, length / 2, width / 2)
    turned = affinity.rotate(centred, heading, origin=(0, 0), use_radians=True)
    return affinity.translate(turned, x, y)


def iou(a, b, with_height=False):
    """The intersection over union of two boxes: of their footprints, or of their volumes."""
    intersection = polygon(a).intersection(polygon(b)).area
    size_a = a[3] * a[4]
    size_b = b[3] * b[4]
    if with_height:
        top = min(a[2] + a[5] / 2, b[2] + b[5] / 2)
        bottom = max(a[2] - a[5] / 2, b[2] - b[5] / 2)
        intersection *= max(0, top - bottom)
        size_a = size_a * a[5]
        size_b = size_b * b[5]
    return float(intersection / (size_a + size_b - intersection))


def random_boxes(rng, count, spread=4.0):
    """`[count, 7]`, centred within `spread` metres of the origin in x and y, so that by default many overlap."""
    centres = rng.uniform(-1, 1, (count, 3)) * [spread, spread, 1]
    sizes = rng.uniform(0.3, 5, (count, 3))
    headings = rng.uniform(-7, 7, count)
    return np.column_stack([centres, sizes, headings])
