import numpy as np
import pytest
import torch

from harness.runs import tiny_experiment
from pcdet.datasets.simulated.kitti_layout import write_dataset
from pcdet.datasets.simulated.lidar import scan
from pcdet.datasets.simulated.street import Street
from pcdet.errors import DataError
from pcdet.ops import points_in_boxes


def test_labels_enclose_the_cars_points(scenes):
    source = tiny_experiment(scenes).samples(False).source
    for index in range(len(source)):
        points = torch.from_numpy(source.points(index))
        boxes = torch.from_numpy(source.labels(index)[0])
        assert points_in_boxes(points[points[:, 2] > -1.4], boxes, 0.1).any(1).all()


def test_a_wall_hides_what_is_behind_it():
    car = [20, 0, -1, 4, 2, 1.5, 0]
    wall = [10, 0, 0, 0.2, 6, 4, 0]
    street = Street(np.array([0, 0, 1, 1.75]), np.array([car]), np.array([car, wall]), np.array([0, -1]), np.ones(2))
    seen = scan(street, np.random.default_rng(0))
    assert (seen.hits.tolist(), seen.visible.tolist()) == ([0], [0])
    assert seen.points[abs(seen.points[:, 1]) < 1, 0].max() == pytest.approx(9.9, abs=0.1)


def test_a_folder_of_other_files_is_left_alone(tmp_path):
    (tmp_path / "mine.txt").write_text("mine")
    with pytest.raises(DataError, match="not an empty folder"):
        write_dataset(tmp_path, 1, 1)
    assert len(list(tmp_path.iterdir())) == 1
