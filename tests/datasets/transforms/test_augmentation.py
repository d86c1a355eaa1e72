import itertools

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from harness.geometry import iou, random_boxes
from harness.runs import tiny_experiment
from pcdet.datasets import Scene
from pcdet.datasets.transforms.steps import AUGMENTATIONS, StepContext
from pcdet.ops import points_in_boxes
from pcdet.structures.geometry import rotate_xy

generators = st.integers(0, 2**31).map(np.random.default_rng)
WORLD = [
    {"NAME": "random_world_flip", "ALONG_AXIS_LIST": ["x", "y"]},
    {"NAME": "random_world_rotation", "WORLD_ROT_ANGLE": [-3, 3]},
    {"NAME": "random_world_scaling", "WORLD_SCALE_RANGE": [0.5, 2]},
    {"NAME": "random_world_translation", "NOISE_TRANSLATE_STD": [1, 2, 3]},
]


def along_box(scene):
    """Each point's place in its box, in units of the box's size."""
    offset = scene.points[:, :3] - scene.boxes[:, :3]
    return np.column_stack([rotate_xy(offset[:, :2], -scene.boxes[:, 6]), offset[:, 2]]) / scene.boxes[:, 3:6]


@given(generators, st.permutations(WORLD))
def test_points_boxes_and_ground_move_together(rng, blocks):
    boxes = random_boxes(rng, 6).astype(np.float32)
    points = rng.uniform(-4, 4, (6, 4)).astype(np.float32)
    ground = np.append([0.1, 0.2, 1], -points[0, :3] @ [0.1, 0.2, 1])
    scene = start = Scene("a", points.copy(), boxes, np.full(6, "Car"), ground)
    for block in blocks:
        scene = AUGMENTATIONS.build(block, "", None)(scene, rng)
    assert np.array_equal(start.points, points)
    assert np.array_equal(scene.points[:, 3], points[:, 3])
    assert scene.points.dtype == scene.boxes.dtype == np.float32
    np.testing.assert_allclose(along_box(scene)[:, ::2], along_box(start)[:, ::2], atol=1e-3)
    assert scene.ground @ [*scene.points[0, :3], 1] == pytest.approx(0, abs=1e-4)


@pytest.mark.parametrize(
    ("block", "outcomes"),
    [
        ({"NAME": "random_world_flip", "ALONG_AXIS_LIST": ["x"]}, {(1, 2, 3), (1, -2, 3)}),
        ({"NAME": "random_world_rotation", "WORLD_ROT_ANGLE": [np.pi / 2] * 2}, {(-2, 1, 3)}),
        ({"NAME": "random_world_scaling", "WORLD_SCALE_RANGE": [2, 2]}, {(2, 4, 6)}),
    ],
)
def test_where_a_point_goes(block, outcomes):
    scene = Scene("a", np.float32([[1, 2, 3]]), np.zeros((0, 7), np.float32), np.zeros(0, str))
    rng = np.random.default_rng(0)
    assert {tuple(AUGMENTATIONS.build(block, "", None)(scene, rng).points[0].round(5)) for _ in range(20)} == outcomes


def gt_sampling(root, **keys):
    samples = tiny_experiment(root).samples(True)
    context = StepContext(samples.pipeline.settings, ("Car",), training=True)
    step = AUGMENTATIONS.build({"NAME": "gt_sampling", **keys}, "", context)
    step.attach(samples.source)
    return step, samples.source.load(0)


@pytest.mark.parametrize("seed", range(3))
def test_sampled_objects_stand_free_on_the_road_with_their_own_points(scenes, seed):
    step, scene = gt_sampling(
        scenes, SAMPLE_GROUPS=["Car:12"], USE_ROAD_PLANE=True, PREPARE={"filter_by_min_points": ["Car:20"]}
    )
    result = step(scene, np.random.default_rng(seed))
    sampled = result.boxes[len(scene.boxes) :]
    assert 0 < len(sampled) <= 12
    assert not any(iou(a, b) for a, b in itertools.combinations(result.boxes, 2))
    bottoms = np.column_stack([sampled[:, :2], sampled[:, 2] - sampled[:, 5] / 2, np.ones(len(sampled))])
    np.testing.assert_allclose(bottoms @ scene.ground, 0, atol=1e-4)
    inside = points_in_boxes(torch.from_numpy(result.points), torch.from_numpy(sampled), 0.005)
    assert inside.sum(1).min() >= 18
    assert not set(map(tuple, result.points[inside.any(0)])) & set(map(tuple, scene.points))


def test_limit_whole_scene_counts_the_objects_present(scenes):
    step, scene = gt_sampling(scenes, SAMPLE_GROUPS={"Car": 2}, LIMIT_WHOLE_SCENE=True)
    assert len(scene.boxes) >= 2
    assert step(scene, np.random.default_rng(0)) is scene


def test_a_class_without_objects_warns(scenes, caplog):
    step, scene = gt_sampling(scenes, SAMPLE_GROUPS=["Car:5"], PREPARE={"filter_by_difficulty": [-1, 0, 1, 2]})
    assert "No Car will be sampled" in caplog.text
    assert step(scene, np.random.default_rng(0)) is scene
