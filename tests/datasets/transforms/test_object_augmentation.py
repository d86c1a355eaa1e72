import numpy as np
import pytest

from pcdet.datasets import Scene
from pcdet.datasets.transforms.steps import AUGMENTATIONS
from pcdet.structures.geometry import rotate_xy

BOXES = np.float32([[0, 0, 0, 4, 2, 2, 0.5], [20, 5, 1, 2, 1, 3, -2]])
PYRAMIDS = {"DROP_PROB": 0, "SPARSIFY_PROB": 0, "SPARSIFY_MAX_NUM": 7, "SWAP_PROB": 0, "SWAP_MAX_NUM": 20}
STEPS = {
    "random_local_translation": {"LOCAL_TRANSLATION_RANGE": [1, 2], "ALONG_AXIS_LIST": ["x", "z"]},
    "random_local_rotation": {"LOCAL_ROT_ANGLE": [1, 2]},
    "random_local_scaling": {"LOCAL_SCALE_RANGE": [1.5, 2]},
    "random_world_frustum_dropout": {"INTENSITY_RANGE": [0.25, 0.25], "DIRECTION": ["left"]},
    "random_local_frustum_dropout": {"INTENSITY_RANGE": [0.25, 0.25], "DIRECTION": ["top", "bottom"]},
    "random_local_pyramid_aug": PYRAMIDS,
}


def make_scene():
    """300 points in each box, with intensities of 0 to 1 and 10 to 11, and a last one far from both."""
    rng = np.random.default_rng(0)
    clouds = []
    for number, box in enumerate(BOXES):
        offsets = rng.uniform(-0.49, 0.49, (300, 3)) * box[3:6]
        offsets[:, :2] = rotate_xy(offsets[:, :2], box[6])
        clouds.append(np.column_stack([offsets + box[:3], rng.random(300) + 10 * number]))
    return Scene("a", np.float32([*clouds[0], *clouds[1], [50, -3, 0, 5]]), BOXES, np.array(["A", "B"]))


def apply(name, scene, seed=0, **keys):
    return AUGMENTATIONS.build({"NAME": name} | STEPS[name] | keys, "", None)(scene, np.random.default_rng(seed))


def in_box(scene, number):
    """Where the points with that box's intensities lie in it, in units of its size."""
    box = scene.boxes[number]
    of_box = abs(scene.points[:, 3] - 10 * number - 0.5) <= 0.5
    offsets = scene.points[of_box, :3] - box[:3]
    return np.column_stack([rotate_xy(offsets[:, :2], -box[6]), offsets[:, 2]]) / box[3:6]


def face_counts(scene, number):
    relative = in_box(scene, number)
    return np.bincount(2 * abs(relative).argmax(1) + (relative.max(1) == abs(relative).max(1)), minlength=6)


@pytest.mark.parametrize(
    ("name", "columns"),
    [("random_local_translation", [0, 2]), ("random_local_rotation", [6]), ("random_local_scaling", [3, 4, 5])],
)
def test_points_move_with_their_box(name, columns):
    start = make_scene()
    scene = apply(name, start)
    assert np.flatnonzero((scene.boxes != BOXES).any(0)).tolist() == columns
    assert scene.points[-1].tolist() == start.points[-1].tolist()
    for number in (0, 1):
        np.testing.assert_allclose(in_box(scene, number), in_box(start, number), atol=1e-5)


def test_frustum_dropout():
    start = make_scene()
    scene = apply("random_world_frustum_dropout", start)
    y = start.points[:, 1]
    assert np.array_equal(scene.points, start.points[y <= y.max() - (y.max() + 3) / 4])
    assert scene.names.tolist() == ["A"]
    scene = apply("random_local_frustum_dropout", start)
    for number in (0, 1):
        assert np.array_equal(in_box(scene, number), in_box(start, number)[abs(in_box(start, number)[:, 2]) < 0.25])


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize(("chance", "left"), [("DROP_PROB", 0), ("SPARSIFY_PROB", 7)])
def test_one_pyramid_of_each_object_is_emptied_or_thinned(seed, chance, left):
    start = make_scene()
    scene = apply("random_local_pyramid_aug", start, seed, **{chance: 1, "SWAP_PROB": 1})
    for number in (0, 1):
        counts = face_counts(scene, number)
        assert counts[counts != face_counts(start, number)].tolist() == [left]


def test_swapped_pyramids_keep_their_place_in_the_box_and_take_on_its_intensity():
    start = make_scene()
    scene = apply("random_local_pyramid_aug", start, SWAP_PROB=1)
    before = np.stack([face_counts(start, 0), face_counts(start, 1)])
    after = np.stack([face_counts(scene, 0), face_counts(scene, 1)])
    swapped = (before != after).any(0)
    assert swapped.any()
    assert np.array_equal(after[:, swapped], before[::-1, swapped])
    places = [np.sort(np.concatenate([in_box(state, 0), in_box(state, 1)]), axis=0) for state in (start, scene)]
    np.testing.assert_allclose(*places, atol=1e-5)
    assert np.array_equal(apply("random_local_pyramid_aug", start, SWAP_PROB=1, SWAP_MAX_NUM=200).points, start.points)


@pytest.mark.parametrize("name", STEPS)
def test_no_boxes_and_no_points(name):
    scene = make_scene()
    assert len(apply(name, scene.keep_boxes(np.zeros(2, bool))).boxes) == 0
    assert len(apply(name, scene.keep_points(np.zeros(601, bool))).points) == 0
