"""Pre-labels are written as the project has its labels, and predictions in the scans' own coordinates."""

import numpy as np
import pytest
from scipy.spatial.transform import Rotation

from harness.label_tools import AMBIGUOUS, EVIDENT, assert_same_boxes, export, parked_cars
from pcdet.datasets.conventions import LabelSettings
from pcdet.datasets.custom.project import read_project
from pcdet.errors import ConfigError
from pcdet.inference import Predictor
from pcdet.inference.prelabels import PrelabelWriter
from pcdet.structures import Boxes

FRAMES = [parked_cars(np.random.default_rng(seed)) for seed in range(2)]
FOUND = Boxes(parked_cars(np.random.default_rng(9)), names=np.array(["Car"] * 3))


def prelabel(root, tool, scan_scale=1, **keys):
    """Replace the first frame's labels, and read them again."""
    frame = read_project(root).frames[0]
    frame.label_file.unlink()
    convention = LabelSettings.model_validate(keys)
    writer = PrelabelWriter(tool, frame.label_file.parent, convention, scan_scale)
    writer.write(writer.target(frame.label_file.parent, "0", frame.scan), FOUND, frame.scan)
    assert frame.label_file.is_file()
    return convention.decode(read_project(root, convention.format).frames[0].labels.boxes)


@pytest.mark.parametrize("name", [name for name in EVIDENT if name.startswith("labelcloud") or name.endswith("visely")])
@pytest.mark.parametrize("frames", [1, 2])
def test_the_projects_own_format_is_written(tmp_path, name, frames):
    tool = "labelcloud" if name.startswith("labelcloud") else "supervisely"
    assert_same_boxes(prelabel(export(EVIDENT[name], tmp_path, FRAMES[:frames]), tool), FOUND.boxes)


def test_the_models_config_settles_what_the_folder_leaves_open(tmp_path):
    export(AMBIGUOUS["labelcloud_centroid_rel"], tmp_path, FRAMES)
    assert_same_boxes(prelabel(tmp_path, "labelcloud", FORMAT="labelcloud_centroid_rel"), FOUND.boxes)
    with pytest.raises(ConfigError, match="give that one's name as --format"):
        prelabel(tmp_path, "labelcloud")


def test_the_training_labels_convention_is_followed(tmp_path):
    export(EVIDENT["sustechpoints"], tmp_path, FRAMES)
    boxes = prelabel(tmp_path, "sustechpoints", scan_scale=2, FORMAT="sustechpoints", FACING_Y=True, SCALE=0.01)
    assert_same_boxes(boxes, FOUND.boxes * ([2] * 6 + [1]))


def test_a_format_that_cannot_be_written_is_refused(tmp_path):
    with pytest.raises(ConfigError, match="use json, kitti"):
        PrelabelWriter("kitti_tracklets", tmp_path, LabelSettings(), 1)


def test_a_tilted_sensor_in_millimetres_gets_its_boxes_in_its_own_frame(checkpoint, predictor, own_data):
    points = np.load(own_data / "points" / "000001.npy").astype(float)
    expected = predictor(points).boxes[0]
    angles = (0.2, -0.4, 1.0)
    to_sensor = Rotation.from_euler("xyz", angles).inv()
    points[:, :3] = 1000 * to_sensor.apply(points[:, :3])

    found = Predictor.from_checkpoint(checkpoint, "cpu", scale=0.001, rotation=angles)(points).boxes[0]
    ahead = to_sensor.apply([np.cos(expected[6]), np.sin(expected[6]), 0])
    in_sensor = [*to_sensor.apply(expected[:3]), *expected[3:6], np.arctan2(ahead[1], ahead[0])]
    assert_same_boxes([found / ([1000] * 6 + [1])], [in_sensor], tolerance=0.01)
