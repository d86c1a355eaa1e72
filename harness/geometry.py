"""Boxes through shapely, which shares no code with pcdet."""

import numpy as np
from shapely import affinity, box


def polygon(row):
    x, y, _, length, width, _, heading = map(float, row[:7])
    centred = box(-length / 2, -width / 2, length / 2, width / 2)
    return affinity.translate(affinity.rotate(centred, heading, origin=(0, 0), use_radians=True), x, y)


def iou(a, b, with_height=False):
    shared, sizes = polygon(a).intersection(polygon(b)).area, [a[3] * a[4], b[3] * b[4]]
    if with_height:
        shared *= max(0, min(a[2] + a[5] / 2, b[2] + b[5] / 2) - max(a[2] - a[5] / 2, b[2] - b[5] / 2))
        sizes = [sizes[0] * a[5], sizes[1] * b[5]]
    return float(shared / (sum(sizes) - shared))


def random_boxes(rng, count, spread=4.0):
    centres = rng.uniform(-1, 1, (count, 3)) * [spread, spread, 1]
    return np.column_stack([centres, rng.uniform(0.3, 5, (count, 3)), rng.uniform(-7, 7, count)])
