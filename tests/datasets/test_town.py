"""The simulated town: its ray casting against geometry worked by hand, and what its frames promise."""

import math
from random import Random

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy.spatial.transform import Rotation

from harness.geometry import polygon
from harness.runs import ROOT
from pcdet.config import load_config
from pcdet.datasets.town import people, vehicles
from pcdet.datasets.town.parts import Part, Surface, rod
from pcdet.datasets.town.plan import Plan, Pose
from pcdet.datasets.town.ray_casting import GROUND, NO_RETURN, cast
from pcdet.datasets.town.scan import LEAST_HITS, random_scan
from pcdet.datasets.town.sensors import Sensor, random_sensor
from pcdet.errors import ConfigError
from pcdet.experiment import Experiment
from pcdet.ops import points_in_boxes

STARTER = ROOT / "cfgs/simulated/starter.yaml"
HEIGHT = 2.0
seeds = st.integers(0, 2**31)


def scanned(*parts):
    """The returns of a sensor without noise that looks all around, and what each came from."""
    azimuths, elevations = np.meshgrid(np.arange(-180, 180, 0.5), np.arange(-40.1, 40, 1), indexing="ij")
    sensor = Sensor(HEIGHT, np.radians(azimuths.ravel()), np.radians(elevations.ravel()), np.zeros(azimuths.size))
    rays, ranges, sources = cast(sensor, np.array([part.row() for part in parts]), 70, np.random.default_rng(0))
    return rays * ranges[:, None] + (0, 0, HEIGHT), sources, rays


@given(st.floats(-math.pi, math.pi), st.floats(0, 12), st.tuples(*[st.floats(-3, 3)] * 3))
def test_a_turned_box_is_hit_where_the_slab_method_says(bearing, distance, angles):
    centre = np.array([distance * math.cos(bearing), distance * math.sin(bearing), 6])
    half_size = np.array([2.5, 1, 0.7])
    points, sources, rays = scanned(Part(tuple(centre), tuple(2 * half_size), angles=angles))

    into_box = Rotation.from_euler("xyz", angles).inv()
    origin = into_box.apply((0, 0, HEIGHT) - centre)
    with np.errstate(divide="ignore"):
        faces = (np.stack([-half_size, half_size])[:, None] - origin) / into_box.apply(rays)
    enters = faces.min(0).max(1)
    is_hit = (enters > 0) & (enters <= faces.max(0).min(1))
    assert np.array_equal(sources == 0, is_hit)
    np.testing.assert_allclose(points[is_hit], rays[is_hit] * enters[is_hit, None] + (0, 0, HEIGHT), atol=1e-6)


def test_a_ball_a_rod_and_a_slope_have_their_shapes():
    ball = Part((-6, 0, 2), (2, 2, 2), corner=1, edge=1)  # across the seam of the azimuths
    wedge = Part((0, 6, 1), (4, 2, 2), taper=(2, 0, 0), angles=(0, 0, -math.pi / 2))
    points, sources, _ = scanned(ball, rod((5, -1, 1), (5, 1, 3), 0.4), wedge)

    on_ball = points[sources == 0]
    np.testing.assert_allclose(np.linalg.norm(on_ball - (-6, 0, 2), axis=1), 1, atol=0.005)
    assert on_ball[:, 1].min() < -0.9 < 0.9 < on_ball[:, 1].max()
    on_rod = points[sources == 1]
    along = ((on_rod[:, 1] + on_rod[:, 2] - 2) / 2).clip(-1, 1)
    np.testing.assert_allclose(np.linalg.norm(on_rod - np.c_[0 * along + 5, along, along + 2], axis=1), 0.2, atol=0.005)
    on_slope = points[sources == 2]
    np.testing.assert_allclose(on_slope[:, 1] - on_slope[:, 2], 4, atol=0.007)
    np.testing.assert_allclose(points[sources == GROUND, 2], 0, atol=1e-9)
    assert min(len(on_rod), len(on_slope)) > 100


def test_glass_lets_rays_through_and_dark_paint_keeps_them():
    wall = Part((8, 0, 5), (0.1, 60, 10))
    is_in_front = scanned(Part((4, 0, 3), (0.1, 4, 2)), wall)[1] == 0
    _, sources, _ = scanned(Part((4, 0, 3), (0.1, 4, 2), Surface(transparent=0.5, absorbed=0.6)), wall)
    shares = [np.mean(sources[is_in_front] == source) for source in (0, 1, NO_RETURN)]
    assert shares == pytest.approx([0.2, 0.5, 0.3], abs=0.03)


def test_glossy_paint_fails_at_a_grazing_angle_and_foliage_lets_rays_in():
    def returned_share(centre):
        matt, glossy = (scanned(Part(centre, (0.1, 2, 2), Surface(gloss=gloss)))[1] == 0 for gloss in (0, 1))
        return glossy.sum() / matt.sum()

    assert returned_share((6, 0, 2)) > 0.98
    assert returned_share((1.5, 6, 2)) < 0.65
    points, sources, rays = scanned(Part((15, 0, 5), (20, 40, 10), Surface(depth=0.5)))
    is_ahead = (sources == 0) & (rays[:, 0] > 0.95) & (rays[:, 2] > 0)
    assert np.mean(points[is_ahead, 0] - 5) == pytest.approx(0.5, rel=0.12)


@given(st.lists(st.tuples(*[st.floats(-6, 6)] * 3, st.floats(0.2, 6), st.floats(0.2, 3)), max_size=8))
def test_a_plan_takes_what_touches_nothing(rectangles):
    plan = Plan(Random(0), 70, 2 * math.pi)
    taken = []
    for x, y, heading, length, width in rectangles:
        outline = polygon([x, y, 0, length, width, 1, heading])
        if plan.reserve(Pose(x, y, heading), length, width):
            assert all(outline.intersection(other).area < 1e-9 for other in taken)
            taken.append(outline)
        else:
            assert min(outline.distance(other) for other in taken) < 1e-9


@pytest.mark.parametrize("make", [vehicles.car, vehicles.truck, vehicles.bus, people.pedestrian, people.cyclist])
def test_a_things_box_fits_its_points(make):
    for seed in range(8):
        thing = make(Random(seed))
        plan = Plan(Random(0), 70, 2 * math.pi)
        plan.place(thing, Pose(0, thing.size[0] / 2 + 3, 0.8 * seed))
        moved = [Part(row[:3], row[3:6], Surface(), *row[9:11], row[11:14], row[6:9]) for row in plan.parts()[0]]
        points, sources, _ = scanned(*moved)
        points = points[sources >= 0]
        inside = points_in_boxes(torch.from_numpy(points), torch.from_numpy(plan.boxes()[0]), margin=0.1)
        assert inside.float().mean() > 0.93  # a bag or a mirror may stick out
        assert points[:, 2].max() > 0.85 * thing.size[2]


def test_sensors_are_of_many_kinds():
    sensors = [random_sensor(np.random.default_rng(seed), math.pi) for seed in range(150)]
    beams = {len(np.unique(sensor.elevations)) for sensor in sensors}
    assert beams >= {16, 32, 40, 64, 128}
    assert max(beams) > 1000  # solid state
    assert min(sensor.height for sensor in sensors) < 0.7
    assert max(sensor.height for sensor in sensors) > 5
    assert all(
        (np.diff(sensor.azimuths) >= 0).all() and abs(sensor.azimuths).max() <= math.pi / 2 for sensor in sensors
    )


def test_scans_go_all_around_and_their_labels_have_points():
    scans = [random_scan(np.random.default_rng(seed)) for seed in range(6)]
    boxes = np.concatenate([scan.boxes for scan in scans])
    assert set(np.concatenate([scan.names for scan in scans])) == set(load_config(STARTER).CLASS_NAMES)
    assert (boxes[:, :2].min(0) < -50).all()
    assert (boxes[:, :2].max(0) > 50).all()
    for scan in scans:
        grown = torch.from_numpy(scan.boxes + np.float32([0, 0, 0, 0.4, 0.5, 0.6, 0]))
        assert (points_in_boxes(torch.from_numpy(scan.points), grown).sum(1) >= LEAST_HITS).float().mean() > 0.97


def test_a_frame_depends_on_its_seed_split_and_number_alone():
    def points(training, indices, seed=0):
        config = load_config(STARTER, [("DATA_CONFIG.SCENE_SEED", str(seed))])
        source = Experiment(config, STARTER).source(training)
        return [source.load(index).points for index in indices][-1]

    assert np.array_equal(points(True, [3]), points(True, [1, 3, 3]))
    for other in (points(True, [4]), points(False, [3]), points(True, [3], seed=1)):
        assert not np.array_equal(other, points(True, [3]))


def test_an_intensity_is_refused():
    config = load_config(STARTER)
    config.DATA_CONFIG["POINT_FEATURE_ENCODING"] = {"src_feature_list": ["x", "y", "z", "intensity"]}
    with pytest.raises(ConfigError, match="only x, y and z"):
        Experiment(config, STARTER)
