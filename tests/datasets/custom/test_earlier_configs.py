"""A config from pcdet 0.1 states no label format. It keeps its meaning, or is told of the misreading."""

import numpy as np
import pytest

from harness.label_tools import AMBIGUOUS, EVIDENT, assert_same_boxes, export, parked_cars
from pcdet.datasets.conventions import LabelSettings
from pcdet.datasets.custom.earlier_configs import read_for_config

FRAMES = [parked_cars(np.random.default_rng(seed)) for seed in range(2)]


def read(root, crops_to_view=False, **keys):
    """The first frame's boxes, and the doubts as one text."""
    settings = LabelSettings.model_validate(keys)
    project, doubts = read_for_config(root, settings, crops_to_view)
    return settings.decode(project.frames[0].labels.boxes), " ".join(map(str, doubts))


@pytest.mark.parametrize(
    "name", ["text", "supervisely", "labelcloud_centroid_rel", "labelcloud_kitti_untransformed", "supervisely_episode"]
)
def test_what_was_read_right_draws_no_warning(tmp_path, name):
    boxes, doubts = read(export(EVIDENT[name], tmp_path, FRAMES))
    assert_same_boxes(boxes, FRAMES[0])
    assert doubts == ""


@pytest.mark.parametrize(
    ("name", "warning"),
    [
        ("cvat_supervisely", "misread them as supervisely"),
        ("kitti_tracklets", "misread them as datumaro_tracklets"),
        ("labelcloud_kitti", "misread them as kitti"),
        ("labelcloud_kitti_untransformed_lwh", "misread them as labelcloud_kitti_untransformed"),
        ("cvat_tracklets", "fill gaps"),
        ("sustechpoints", "overturned boxes"),
        ("kitti", "ignored the camera's rotation"),
    ],
)
def test_a_misreading_is_corrected_with_a_warning_until_the_format_is_stated(tmp_path, name, warning):
    boxes, doubts = read(export(EVIDENT[name], tmp_path, FRAMES))
    assert_same_boxes(boxes, FRAMES[0])
    assert warning in doubts
    assert read(tmp_path, FORMAT=name)[1] == ""


@pytest.mark.parametrize("tag_order", ["whl", "hwl"])
def test_a_flag_that_put_cvats_tracklets_right_still_does(tmp_path, tag_order):
    export(lambda *arguments: AMBIGUOUS["cvat_tracklets"](*arguments, tag_order=tag_order), tmp_path, FRAMES)
    boxes, doubts = read(tmp_path, SWAP_LENGTH_WIDTH=True)
    assert_same_boxes(boxes, FRAMES[0])
    assert "look like" not in doubts
    assert "could be" not in doubts


def test_flags_keep_the_reading_that_they_were_fitted_to(tmp_path):
    boxes, doubts = read(export(EVIDENT["cvat_supervisely"], tmp_path, FRAMES), SWAP_LENGTH_WIDTH=True)
    assert_same_boxes(boxes, FRAMES[0] + [0, 0, 0, 0, 0, 0, np.pi / 2])
    assert "They are read as supervisely, as in pcdet 0.1" in doubts


def test_where_the_files_do_not_tell_the_earlier_reading_stays(tmp_path):
    boxes, doubts = read(export(AMBIGUOUS["datumaro_tracklets"], tmp_path, FRAMES))
    assert_same_boxes(boxes, FRAMES[0])
    assert "could be datumaro_tracklets or cvat_tracklets" in doubts


def test_a_crop_to_an_unknown_view_is_doubted(tmp_path):
    _, doubts = read(export(EVIDENT["kitti"], tmp_path, FRAMES), crops_to_view=True, FORMAT="kitti")
    assert "the scans are not cropped" in doubts
