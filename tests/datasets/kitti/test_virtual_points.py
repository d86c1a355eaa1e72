import numpy as np
import pytest
import torch
from PIL import Image

from harness.runs import ROOT, tiny_experiment
from pcdet.config import load_config
from pcdet.datasets import Pipeline, Scene
from pcdet.datasets.kitti.virtual_points import REAL, VIRTUAL
from pcdet.datasets.loading.frame_dataset import Request
from pcdet.errors import DataError
from pcdet.structures.geometry import transform_points

CONFIG = ROOT / "cfgs" / "kitti_models" / "virconv_l.yaml"


def samples(root, training=False, **overrides):
    return tiny_experiment(root, CONFIG, **overrides).samples(training)


def test_virconvs_own_files_are_read_in_place(two_frames):
    folder = two_frames / "training" / "velodyne_depth"
    folder.mkdir()
    np.save(folder / "000008.npy", np.array([[10, 1, -1, 5, 0, 0, 0, 2], [12, 0, 0, 0, 30, 20, 10, 1]], np.float16))
    source = samples(two_frames).source
    assert source.points(0).tolist() == [[10, 1, -1, 0.5, 0, 0, 0, REAL], [12, 0, 0, 0, 30, 20, 10, VIRTUAL]]
    np.save(folder / "000008.npy", np.zeros((5, 4), np.float16))
    with pytest.raises(DataError, match=r"(?s)000008.npy.*4 values for each point"):
        source.points(0)


def test_a_depth_map_becomes_points_at_its_depth(two_frames):
    folder = two_frames / "training" / "depth"
    folder.mkdir()
    stored = np.zeros((352, 1216), np.uint16)  # the usual crop of 375 x 1242
    stored[200:210, 600:620] = 20 * 256
    Image.fromarray(stored).save(folder / "000008.png")
    source = samples(two_frames, DATA_CONFIG__VIRTUAL_POINTS__DEPTH_MAPS="depth").source
    points = source.points(0)
    seen = transform_points(source.infos[0].camera.image_from_lidar, points[points[:, 7] == VIRTUAL, :3])
    np.testing.assert_allclose(seen[:, 2], 20, atol=0.02)
    pixels = seen[:, :2] / seen[:, 2:]
    np.testing.assert_allclose([pixels.min(0), pixels.max(0)], [[613, 223], [633, 233]], atol=2)

    Image.fromarray(stored.astype(np.uint8)).save(folder / "000008.png")
    with pytest.raises(DataError, match=r"(?s)000008.png.*16-bit"):
        samples(two_frames, DATA_CONFIG__VIRTUAL_POINTS__DEPTH_MAPS="depth")


def test_classical_completion_stays_near_the_scan_and_evaluation_repeats(two_frames, caplog):
    from scipy.spatial import KDTree

    dataset = samples(two_frames)
    points = dataset.source.points(0)
    real = points[points[:, 7] == REAL, :3]
    virtual = points[points[:, 7] == VIRTUAL, :3]
    assert len(real) * 16 == (two_frames / "training" / "velodyne" / "000008.bin").stat().st_size
    assert len(virtual) > 2 * len(real)
    assert np.quantile(KDTree(real).query(virtual)[0], 0.9) < 0.3
    assert "weaker than the paper's input" in caplog.text
    first = dataset.load(Request(0, [0])).batch
    second = dataset.load(Request(0, [0])).batch
    assert torch.equal(first["voxels"], second["voxels"])


def test_a_training_batch_has_both_kinds_of_points_and_its_cameras(two_frames):
    batch = samples(two_frames, training=True).load(Request(0, range(2))).batch
    assert batch["voxels"][:, 0, 7].unique().tolist() == [VIRTUAL, REAL]
    assert batch["image_from_lidar"].shape == (2, 3, 4)


def test_discard_keeps_the_real_and_the_distant_points():
    config = load_config(CONFIG, [("DATA_CONFIG.DATA_AUGMENTOR.AUG_CONFIG_LIST", "[]")])
    x, tags = np.repeat([[10, 10, 50], [REAL, VIRTUAL, VIRTUAL]], [70, 950, 50], axis=1)
    points = np.column_stack([x, np.zeros((len(x), 6)), tags]).astype(np.float32)
    scene = Scene("a", points, np.zeros((0, 7), np.float32), np.zeros(0, str))
    kept = Pipeline(config.DATA_CONFIG, ["Car"], training=True)(scene, np.random.default_rng(0)).points
    assert kept[:70, 7].tolist() == [REAL] * 70
    assert (kept[70:, 0] == 50).sum() == 50
    assert (kept[70:, 0] == 10).sum() == pytest.approx(0.2 * 1000 - 50, abs=1)
