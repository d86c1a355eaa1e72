"""Whether the starter's weights help with objects and scales that its town does not have.

    python -m benchmarks.other_objects OUTPUT_DIR [--epochs N]

Each made-up site gets `pcdet init`, with and without `--no_pretrained`, and the same short training on 20 frames. The
figure is the bird's-eye mAP at IoU 0.5, on 20 others.
"""

import argparse
import json
import math
import shutil
from collections.abc import Callable
from pathlib import Path
from random import Random

import numpy as np

from benchmarks.custom_data import pcdet
from pcdet.datasets.town import scenery
from pcdet.datasets.town.parts import Part, Thing, rod, upright
from pcdet.datasets.town.plan import Plan, Pose
from pcdet.datasets.town.ray_casting import NO_RETURN, cast
from pcdet.datasets.town.sensors import Sensor
from pcdet.io.labels.boxes import Labels
from pcdet.io.labels.text import format_text_labels

_FRAMES = 20  # of each split
_LEAST_HITS = 10


def boat(random: Random) -> Thing:
    """A hull that narrows to its keel, with a wheelhouse and a mast."""
    length = random.uniform(3.5, 6)
    width = length * random.uniform(0.25, 0.35)
    hull = Part((0, 0, 0.35), (length, width, 0.7), corner=width / 2, taper=(0.9, 0.1, 0.3), angles=(math.pi, 0, 0))
    house = Part((-length * random.uniform(0, 0.25), 0, 1), (length / 4, width * 0.6, 0.6))
    return Thing((length, width, 1.8), [hull, house, rod((0.3, 0, 0.7), (0.3, 0, 1.75), 0.08)], "boat")


def chair(random: Random) -> Thing:
    """A seat on four legs, with a back."""
    side = random.uniform(1.2, 1.6)
    parts = [upright((side, side, 0.15), bottom=1.1), Part((0.08 - side / 2, 0, 1.8), (0.15, side, 1.2))]
    for x in (0.08 - side / 2, side / 2 - 0.08):
        parts += [Part((x, y, 0.55), (0.14, 0.14, 1.1)) for y in (0.08 - side / 2, side / 2 - 0.08)]
    return Thing((side, side, 2.4), parts, "chair")


# Each site is built at a street's scale, and then multiplied by this.
_SITES = {"harbour": (boat, 6.0), "hall": (chair, 0.35)}


def write_site(root: Path, make: Callable[[Random], Thing], scale: float) -> None:
    """Write frames in the custom layout, with both splits' lists."""
    shutil.rmtree(root, ignore_errors=True)
    for folder in ("points", "labels", "ImageSets"):
        (root / folder).mkdir(parents=True)
    names = [f"{number:03}" for number in range(2 * _FRAMES)]
    (root / "ImageSets/train.txt").write_text("\n".join(names[:_FRAMES]))
    (root / "ImageSets/val.txt").write_text("\n".join(names[_FRAMES:]))
    azimuths, elevations = np.radians(np.meshgrid(np.arange(-45, 45, 0.35), np.linspace(-22, 4, 48), indexing="ij"))

    for number, name in enumerate(names):
        random = Random(number)
        rng = np.random.default_rng(number)
        plan = Plan(random, reach=40, field_of_view=math.pi / 2)
        for maker in [make] * 7 + [scenery.bulky_thing, scenery.framework, scenery.street_furniture] * 3:
            pose = Pose(0, 0, random.uniform(-0.7, 0.7)).moved(random.uniform(7, 32), 0, random.uniform(-3, 3))
            plan.place(maker(random), pose)
        sensor = Sensor(3, azimuths.ravel(), elevations.ravel(), rng.normal(0, 0.02, azimuths.size))
        parts, owners = plan.parts()
        rays, ranges, sources = cast(sensor, parts, 40, rng)
        points = rays * (ranges + sensor.range_errors)[:, None] + (0, 0, sensor.height)
        np.save(root / "points" / f"{name}.npy", scale * points[sources != NO_RETURN])

        boxes, classes = plan.boxes()
        boxes[:, :6] *= scale
        is_labelled = (classes != "") & (np.bincount(owners[sources[sources >= 0]], None, len(boxes)) >= _LEAST_HITS)
        labels = Labels(boxes[is_labelled], classes[is_labelled])
        (root / "labels" / f"{name}.txt").write_text(format_text_labels(labels))


def main() -> None:
    """Train both ways on each site."""
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("output", type=Path)
    parser.add_argument("--epochs", type=int, default=15)
    args = parser.parse_args()

    for site, (make, scale) in _SITES.items():
        folder = args.output / site
        write_site(folder / "data", make, scale)
        for start, flags in {"starter": [], "random": ["--no_pretrained"]}.items():
            config = folder / f"{start}.yaml"
            shutil.rmtree(folder / start, ignore_errors=True)
            pcdet("init", folder / "data", "--out", config, "--size", "small", "--overwrite", *flags, quiet=True)
            schedule = ["--epochs", args.epochs, "--val_interval", 0]
            pcdet("train", "--cfg", config, "--output_dir", folder / start, *schedule, quiet=True)
            metrics = json.loads((folder / start / "metrics.json").read_text())
            print(f"{site}, from {start} weights: mAP {metrics['mAP']:.1f}, in 3D {metrics['mAP_3d']:.1f}", flush=True)


if __name__ == "__main__":
    main()
