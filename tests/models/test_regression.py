"""Every shipped model's numbers on a simulated scan, so that they are pinned without outside data too.

A model's values are those of its first release, which `test_reference.py` ties to OpenPCDet's. After adding a config,
write its values with `python -m tests.models.test_regression CONFIG`. Change others only to correct a wrong result.
"""

import json
import sys
import tempfile
from pathlib import Path

import numpy as np
import pytest
import torch

from harness.runs import tiny_experiment
from harness.shrunk import CAMERA, SHIPPED, made_up_cameras, shrunk
from pcdet.datasets import Scene, collate
from pcdet.datasets.cameras import lifting, warps
from pcdet.datasets.cameras.settings import ImageSettings, VirtualPointSettings
from pcdet.datasets.kitti.virtual_points import REAL, VIRTUAL
from pcdet.datasets.simulated import kitti_layout
from pcdet.models import Candidates
from pcdet.ops import voxelize

VALUES = Path(__file__).with_name("regression_values.json")


def key_of(config):
    return f"{config.parent.name}/{config.stem}"


def around_the_nearest_car(scenes, layout):
    """A batch of one frame: the first simulated scan, moved so that a car stands in the model's small range."""
    source = tiny_experiment(scenes).source(training=True)
    points = source.points(0).copy()
    boxes, _ = source.labels(0)
    car = boxes[np.argmin(np.hypot(boxes[:, 0], boxes[:, 1]))].copy()
    shift = car[:2] - [0.13, 0.21]  # off the cells' borders
    points[:, :2] -= shift
    car[:2] -= shift
    points = points[(np.abs(points[:, :2]) < layout.grid.point_range[3]).all(axis=1)]
    if layout.channels in (5, 6):  # nuScenes has a time, and velocities; Waymo has an elongation too
        points = np.pad(points, ((0, 0), (0, layout.channels - 4)))
        car = np.append(car, [1, -2])
    if layout.channels == 8:  # VirConv has a colour and a tag
        points = np.column_stack([points, points[:, [3, 3, 3]], np.resize([REAL, VIRTUAL], len(points))])
    points = points[:, : layout.channels].astype(np.float32)
    voxels = None
    if layout.voxel_caps:
        voxels = voxelize(torch.from_numpy(points), layout.grid, *layout.voxel_caps)
    names = np.array(layout.class_names)  # it is labelled as every class, so that every head has a target
    labels = np.tile(car, (len(names), 1)).astype(np.float32)
    scene = Scene("car", points, labels, names, None, CAMERA, voxels)
    if layout.images:
        scene = scene.replace(cameras=loaded_cameras(points, layout))
    return collate([scene], layout.class_names)


def loaded_cameras(points, layout):
    rng, cameras = np.random.default_rng(0), []
    for camera in made_up_cameras(rng, layout.class_names):
        camera = camera.replace(lifted=lifting.lift(camera, points, layout.class_names, VirtualPointSettings(), rng))
        cameras.append(warps.fitted(camera, ImageSettings(FINAL_DIM=layout.images.size), None))
    return tuple(cameras)


def best_box(decoded):
    if isinstance(decoded, Candidates):
        return decoded.boxes[0, decoded.logits[0].amax(dim=1).argmax()]
    return decoded[0]["pred_boxes"][decoded[0]["pred_scores"].argmax()]


def measure(config, scenes):
    """From seeded weights, in training mode: the loss terms, the sizes of gradients, and the first stage's best box."""
    torch.manual_seed(0)
    model, _ = shrunk(config)
    predictions = []
    head = model.dense_head or model.point_head
    head.register_forward_hook(lambda _, __, output: predictions.append(output))
    result, terms, _ = model(around_the_nearest_car(scenes, model.layout))
    result["loss"].backward()
    values = {name: float(term) for name, term in terms.items()}
    with torch.no_grad():
        box = best_box(getattr(head, "decode", head.candidates)(predictions[0]))
    values |= {f"box {column}": float(value) for column, value in enumerate(box)}

    components = dict(model.named_children())
    if "roi_head" in components:  # its BatchNorm sees four RoIs here, which blows up rounding on the way back
        components = {name: component for name, component in components.items() if component is head}
    for name, component in components.items():
        gradients = [parameter.grad.flatten() for parameter in component.parameters() if parameter.requires_grad]
        if gradients:
            values[f"gradient of {name}"] = float(torch.cat(gradients).double().norm())
    return values


@pytest.mark.parametrize("config", SHIPPED, ids=key_of)
def test_losses_and_gradients_are_those_of_the_release(config, scenes):
    expected = json.loads(VALUES.read_text()).get(key_of(config))
    assert expected, f"no values are stored; run `python -m tests.models.test_regression {config}`"
    values = measure(config, scenes)
    assert values.keys() == expected.keys()
    for name, value in values.items():
        # Gradients pass through every ReLU, and rounding on another processor flips a few of those.
        tolerance = 2e-2 if name.startswith("gradient") else 1e-3
        assert value == pytest.approx(expected[name], rel=tolerance, abs=1e-3 if name.startswith("box") else 0), name


def write_values(configs):
    stored = json.loads(VALUES.read_text())
    with tempfile.TemporaryDirectory() as folder:
        kitti_layout.write_dataset(Path(folder) / "scenes", train=8, val=4)
        for config in configs:
            values = measure(config, Path(folder) / "scenes")
            stored[key_of(config)] = {name: float(f"{value:.6g}") for name, value in values.items()}
    VALUES.write_text(json.dumps(stored, indent=1, sort_keys=True) + "\n")


if __name__ == "__main__":
    write_values([Path(argument).resolve() for argument in sys.argv[1:]])
