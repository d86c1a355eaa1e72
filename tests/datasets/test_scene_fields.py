"""Fields that are added from outside, through public names, and followed through a pipeline and into a batch."""

import dataclasses
import pickle

import numpy as np
import pytest
import torch

from harness.runs import TINY
from pcdet.config import load_config
from pcdet.datasets import Pipeline, Scene, Source, Step, collate, register_processor
from pcdet.datasets.kitti.virtual_points import REAL, VIRTUAL
from pcdet.datasets.loading.frame_dataset import FrameDataset, Request
from pcdet.datasets.loading.workers import load_batches
from pcdet.datasets.transforms.steps import AUGMENTATIONS, PROCESSORS
from pcdet.errors import ConfigError, DataError
from pcdet.structures import Boxes, declare_field

declare_field("serials", per="point", fill=-1)
declare_field("without_fill", per="point")
declare_field("stored_xyz", per="point", fill=np.nan)
declare_field("tracks", per="box", fill=-1)
declare_field("tokens", per="box", fill="sampled")
declare_field("world_from_lidar", per="frame", from_lidar=True)
declare_field("notes", per="frame")
declare_field("pictures", per="camera")
declare_field("picture_from_lidar", per="camera", from_lidar=True)
declare_field("occupied", per="voxel")

RANGE = [-20, -20, -3, 20, 20, 3]
POSE = np.array([[0, -1, 0, 100], [1, 0, 0, 200], [0, 0, 1, 2], [0, 0, 0, 1]], float)
FEATURES = ["x", "y", "z", "intensity", "serial", "tag"]
FRUSTUM = {"INTENSITY_RANGE": [0.2, 0.3], "DIRECTION": ["left", "top"]}
VOXELS = {"VOXEL_SIZE": [1, 1, 1], "MAX_POINTS_PER_VOXEL": 3, "MAX_NUMBER_OF_VOXELS": {"train": 99, "test": 99}}
WORLD_STEPS = {
    "random_world_flip": {"ALONG_AXIS_LIST": ["x", "y"]},
    "random_world_rotation": {"WORLD_ROT_ANGLE": 3},
    "random_world_scaling": {"WORLD_SCALE_RANGE": [0.5, 2]},
    "random_world_translation": {"NOISE_TRANSLATE_STD": 2},
}
BUILT_IN_STEPS = {
    **WORLD_STEPS,
    "gt_sampling": {"SAMPLE_GROUPS": ["Car:8"]},
    "random_local_translation": {"LOCAL_TRANSLATION_RANGE": [1, 2], "ALONG_AXIS_LIST": ["x"]},
    "random_local_rotation": {"LOCAL_ROT_ANGLE": 1},
    "random_local_scaling": {"LOCAL_SCALE_RANGE": [1.5, 2]},
    "random_world_frustum_dropout": FRUSTUM,
    "random_local_frustum_dropout": FRUSTUM,
    "random_local_pyramid_aug": {
        "DROP_PROB": 0.3,
        "SPARSIFY_PROB": 0.3,
        "SPARSIFY_MAX_NUM": 2,
        "SWAP_PROB": 1,
        "SWAP_MAX_NUM": 1,
    },
    "imgaug": {"ROT_LIM": [-5, 5], "RAND_FLIP": True},
    "image_calibrate": {},
    "image_normalize": {},
    "mask_points_and_boxes_outside_range": {},
    "shuffle_points": {},
    "sample_points": {"NUM_POINTS": {"train": 500, "test": 500}},
    "discard_virtual_points": {},
    "real_points_first": {},
    "transform_points_to_voxels_placeholder": {"VOXEL_SIZE": [1, 1, 1]},
    "transform_points_to_voxels": VOXELS,
}
CLASS_NAMES = ["Car", "Van", "Bus"]
NAMES = np.array(["Bus", "Tree", "Car", "Van"])  # a box's name tells which it is, and a tree is no class in use


class Numbered(Source):
    """Each point has its number as a feature, and each box a name of its own, so a field on a wrong row shows."""

    def __init__(self, settings, root, training, class_names):
        super().__init__(settings, root, training, class_names)
        self.frame_ids = ["0", "1", "2"]

    def labels(self, index):
        centres = np.array([[25, 0, 0], [-9, -9, 0], [0, 0, 0], [6, 12, 0]]) + np.array([3 * index, -3 * index, 0])
        return np.float32([[*centre, 2, 2, 2, 0] for centre in centres]), NAMES

    def points(self, index, rng=None):
        count = 400 + 40 * index
        centres = np.resize(self.labels(index)[0][:, :3], (count, 3))
        xyz = centres + np.random.default_rng(index).uniform(-1.2, 1.2, (count, 3))
        xyz[7] = np.nan
        tags = np.resize([VIRTUAL, VIRTUAL, REAL], count)
        return np.float32(np.column_stack([xyz, np.ones(count), np.arange(count), tags]))

    def make_scene(self, index, points):
        return (
            super()
            .make_scene(index, points)
            .replace(
                serials=np.arange(len(points)),
                stored_xyz=points[:, :3].copy(),
                tracks=np.arange(4),
                tokens=np.array(list("abcd")),
                world_from_lidar=POSE,
                notes={"index": index},
                pictures=np.full((2, 3, 4, 5), index, np.uint8),
                picture_from_lidar=np.float32([POSE[:3], 2 * POSE[:3]]),
            )
        )


def make_pipeline(steps, used_features=FEATURES):
    blocks = [{"NAME": name, **keys} for name, keys in steps.items()]
    data_config = {
        "DATASET": "Numbered",
        "DATA_PATH": ".",
        "POINT_CLOUD_RANGE": RANGE,
        "POINT_FEATURE_ENCODING": {"src_feature_list": FEATURES, "used_feature_list": used_features},
        "DATA_AUGMENTOR": [block for block in blocks if block["NAME"] in AUGMENTATIONS],
        "DATA_PROCESSOR": [block for block in blocks if block["NAME"] not in AUGMENTATIONS],
    }
    return Pipeline(data_config, CLASS_NAMES, training=True, kind=Numbered)


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    return Numbered(make_pipeline({}).settings, tmp_path_factory.mktemp("numbered"), True, CLASS_NAMES)


def run(steps, source, seed=0, **fields):
    pipeline = make_pipeline(steps)
    pipeline.attach(source)
    return pipeline(source.load(0).replace(**fields), np.random.default_rng(seed))


def test_every_built_in_step_is_tried_here():
    classes = AUGMENTATIONS.classes | PROCESSORS.classes
    assert {name for name, step in classes.items() if step.__module__.startswith("pcdet.")} == BUILT_IN_STEPS.keys()


@pytest.mark.parametrize("name", [name for name in BUILT_IN_STEPS if name != "gt_sampling"])
def test_each_step_keeps_the_fields_on_their_rows(source, name):
    for seed in range(3):
        scene = run({name: BUILT_IN_STEPS[name]}, source, seed)
        assert scene.fields["serials"].tolist() == scene.points[:, 4].tolist()
        assert NAMES[scene.gt_boxes.tracks].tolist() == scene.names.tolist()
        assert scene.fields["notes"] == {"index": 0}


def test_sampled_objects_get_the_fill_values(source):
    scene = run({"gt_sampling": BUILT_IN_STEPS["gt_sampling"], "shuffle_points": {}}, source)
    assert scene.gt_boxes.tracks.tolist() == [0, 2, 3, -1, -1]
    assert scene.gt_boxes.tokens.tolist() == ["a", "c", "d", "sampled", "sampled"]
    is_sampled = scene.fields["serials"] == -1
    assert np.array_equal(scene.points[~is_sampled, :3], scene.fields["stored_xyz"][~is_sampled])
    assert np.isnan(scene.fields["stored_xyz"][is_sampled]).all()
    in_sampled_box = (abs(scene.points[:, None, :3] - scene.boxes[3:, :3]) < 1.011).all(2).any(1)
    assert is_sampled.sum() > 50
    assert is_sampled.tolist() == in_sampled_box.tolist()


def test_sampling_says_which_field_lacks_a_fill_value(source):
    with pytest.raises(ConfigError, match=r'declare_field\("without_fill", per="point", fill='):
        run({"gt_sampling": BUILT_IN_STEPS["gt_sampling"]}, source, without_fill=np.zeros(399))


@pytest.mark.parametrize("seed", range(3))
def test_poses_and_projections_still_map_each_point_to_its_place(source, seed):
    scene = run(WORLD_STEPS, source, seed)
    moved = np.column_stack([scene.points[:, :3], np.ones(len(scene.points))])
    expected = scene.fields["stored_xyz"] @ POSE[:3, :3].T + POSE[:3, 3]
    np.testing.assert_allclose(moved @ scene.fields["world_from_lidar"][:3].T, expected, atol=1e-4)
    np.testing.assert_allclose(moved @ scene.fields["picture_from_lidar"][1].T, 2 * expected, atol=1e-3)
    assert scene.fields["picture_from_lidar"].dtype == np.float32


def test_leaving_out_a_feature_keeps_the_fields(source):
    scene = make_pipeline({}, ["x", "y", "z", "serial"])(source.load(0), None)
    assert scene.fields["serials"].tolist() == scene.points[:, 3].tolist()


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda scene: scene.replace(points=scene.points[::-1]), "points were replaced without the field `serials`"),
        (lambda scene: scene.replace(points=scene.points[::-1], serials=np.arange(399)), "without .* `stored_xyz`"),
        (lambda scene: dataclasses.replace(scene, points=scene.points[::-1]), "points were replaced"),
        (lambda scene: Scene("a", scene.points[::-1], scene.boxes, scene.names, fields=scene.fields), "were replaced"),
        (lambda scene: scene.replace(boxes=scene.boxes[::-1]), "boxes were replaced without the field `tracks`"),
        (lambda scene: scene.replace_values(points=scene.points[1:]), "398 points, but its field `serials` has 399"),
        (lambda scene: scene.replace(occupied=np.ones(3)), "no voxels; add it after the voxel step"),
        (lambda scene: scene.replace(pictures=np.ones((3, 1))), "differ in their number of cameras"),
        (lambda scene: scene.replace(gt_boxes=scene.boxes), "built-in key"),
        (lambda scene: scene.add_points(scene.points[:1], without_fill=np.ones(1)), "those of the scene lack"),
        (lambda scene: scene.add_points(scene.points[:1], serials=np.ones(2)), "400 points, but .* 401"),
    ],
)
def test_a_change_that_would_misalign_a_field_is_refused(source, change, message):
    with pytest.raises(ValueError, match=message):
        change(pickle.loads(pickle.dumps(source.load(0))))


def test_a_field_must_be_declared(source):
    with pytest.raises(ConfigError, match=r'declare_field\("serial"'):
        source.load(0).replace(serial=None)


def test_added_rows_may_bring_their_own_values(source):
    scene = source.load(0)
    scene = scene.add_points(scene.points[:1], serials=np.array([77]))
    scene = scene.add_boxes(Boxes(scene.boxes[:1], names=np.array(["Van"]), tracks=np.array([9])))
    assert scene.fields["serials"][:2].tolist() == [77, 0]
    assert scene.gt_boxes.tracks.tolist() == [0, 1, 2, 3, 9]
    assert scene.gt_boxes.tokens[-1] == "sampled"


@register_processor("rebuild_the_scene")
class Rebuild(Step):
    def __call__(self, scene, rng):
        return Scene(scene.frame_id, scene.points[::2], scene.boxes, scene.names)


@register_processor("swap_pictures_for_occupancy")
class Occupancy(Step):
    def __call__(self, scene, rng):
        return scene.replace(pictures=None, occupied=scene.voxels.counts.numpy() == 3)


def test_a_step_may_remove_a_field_but_not_forget_one(source):
    scene = run({"transform_points_to_voxels": VOXELS, "swap_pictures_for_occupancy": {}}, source)
    assert "pictures" not in scene.fields
    batch = collate([scene, scene], CLASS_NAMES)
    assert torch.equal(batch["occupied"], batch["voxel_num_points"] == 3)

    with pytest.raises(ConfigError, match="Rebuild returned a scene without its fields serials, stored_xyz"):
        run({"rebuild_the_scene": {}}, source)
    assert len(run({"rebuild_the_scene": {}}, source, **dict.fromkeys(source.load(0).fields)).points) == 200


@pytest.mark.long
def test_the_fields_reach_the_batch_through_a_worker(source, monkeypatch, tmp_path):
    """The worker imports a module that uses a field, while only this process has declared it."""
    (tmp_path / "labelled_points.py").write_text(
        "from pcdet.datasets import Source\n"
        "import numpy as np\n"
        "class LabelledPoints(Source):\n"
        "    frame_ids = ['a', 'b']\n"
        "    def points(self, index, rng=None):\n"
        "        return np.float32([[1, 1, 1, 0, serial, 0] for serial in range(9 + index)])\n"
        "    def labels(self, index):\n"
        "        return np.ones((1, 7), np.float32), np.array(['Car'])\n"
        "    def make_scene(self, index, points):\n"
        "        return super().make_scene(index, points).replace(serials=np.arange(len(points)))\n"
    )
    monkeypatch.syspath_prepend(tmp_path)
    from labelled_points import LabelledPoints

    pipeline = make_pipeline({"shuffle_points": {}})
    pipeline.source_class = LabelledPoints
    dataset = FrameDataset(LabelledPoints(source.settings, tmp_path, True, CLASS_NAMES), pipeline)
    [loaded] = load_batches(dataset, [Request(0, [0, 1])], workers=1)
    assert loaded.incidents == []
    assert loaded.batch["serials"].tolist() == loaded.batch["points"][:, 5].tolist()


def test_collation_lays_out_each_kind_of_field(source):
    scenes = [source.load(0).keep_boxes([2, 3]), source.load(1).keep_boxes([0]), source.load(2).keep_boxes([])]
    scenes[2] = scenes[2].replace(tracks=np.array([]))
    batch = collate(scenes, CLASS_NAMES)
    assert type(batch) is dict
    assert batch["serials"].tolist() == batch["points"][:, 5].tolist()
    assert batch["tracks"].tolist() == [[2, 3], [0, -1], [-1, -1]]
    assert batch["tracks"].dtype == torch.int64
    assert batch["tokens"].tolist() == [["c", "d"], ["a", "sampled"], ["sampled", "sampled"]]
    assert batch["world_from_lidar"].tolist() == [POSE.tolist()] * 3
    assert batch["notes"] == [{"index": 0}, {"index": 1}, {"index": 2}]
    assert batch["pictures"].shape == (3, 2, 3, 4, 5)
    assert batch["pictures"][:, 0, 0, 0, 0].tolist() == [0, 1, 2]


@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        ({"tracks": None}, DataError, "only one of the frames 0 and 1 has tracks"),
        ({"world_from_lidar": POSE[:3]}, DataError, "`world_from_lidar` has different shapes"),
        ({"pictures": np.zeros((2, 3, 4, 6), np.uint8)}, DataError, "`pictures` has different shapes"),
        ({"pictures": np.zeros((1, 3, 4, 5)), "picture_from_lidar": np.zeros((1, 3, 4))}, ConfigError, "lack cameras"),
    ],
)
def test_frames_that_do_not_fit_together_are_refused(source, changes, error, message):
    scenes = [source.load(0).keep_boxes([0]), source.load(1).keep_boxes([0]).replace(**changes)]
    with pytest.raises(error, match=message):
        collate(scenes, CLASS_NAMES)


def test_a_camera_that_only_some_frames_have_is_given_to_none(source):
    scene = source.load(0).keep_boxes([0])
    with_camera = scene.replace(image_from_lidar=POSE[:3])
    assert collate([with_camera, with_camera], CLASS_NAMES)["image_from_lidar"].shape == (2, 3, 4)
    assert "image_from_lidar" not in collate([scene, with_camera], CLASS_NAMES)


def test_a_pipeline_needs_no_voxel_step_but_has_at_most_one(source):
    layout = make_pipeline({"shuffle_points": {}}).layout
    assert layout.voxel_caps is None
    assert layout.grid.cells == (1, 1, 1)
    assert list(layout.grid.point_range) == RANGE
    assert "voxels" not in collate([run({"shuffle_points": {}}, source)], CLASS_NAMES)

    config = load_config(TINY)
    config.DATA_CONFIG.DATA_PROCESSOR = [config.DATA_CONFIG.DATA_PROCESSOR[-1]] * 2
    with pytest.raises(ConfigError, match="has 2 transform_points_to_voxels steps"):
        Pipeline(config.DATA_CONFIG, config.CLASS_NAMES, training=False)
