"""The online tracker, on drives whose true tracks are known."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from pcdet.errors import ConfigError, DataError
from pcdet.inference import Tracker
from pcdet.inference.tracking import motion
from pcdet.structures.geometry import turns_about_z


def cars(xy, *velocity):
    xy = np.reshape(xy, (-1, 2))
    return np.column_stack([xy, np.tile([-1, 4, 1.8, 1.5, 0], (len(xy), 1)), *velocity])


def ids_of(tracker, boxes, scores=0.9, **keys):
    """Each box's id, or 0."""
    tracks = tracker.update(boxes, ["car"] * len(boxes), np.broadcast_to(scores, len(boxes)), **keys)
    assert np.array_equal(tracks.boxes, boxes[tracks.rows], equal_nan=True)
    ids = np.zeros(len(boxes), int)
    ids[tracks.rows] = tracks.track_ids
    return ids.tolist()


@given(st.integers(0, 2**31))
def test_traffic_keeps_its_ids_through_noise_flips_misses_and_any_order(seed):
    rng = np.random.default_rng(seed)
    start = np.column_stack([rng.uniform(-20, 20, 6), 4.0 * np.arange(6)])
    speeds = rng.uniform(-25, 25, 6)
    tracker = Tracker()
    pairs = set()
    for frame in range(25):
        boxes = cars(start + np.outer(0.1 * frame * speeds, [1, 0]) + rng.normal(0, 0.08, (6, 2)))
        boxes[:, 6] = np.pi * rng.integers(2, size=6)
        seen = rng.permutation([car for car in range(6) if not 8 + car <= frame < 12 + car])
        pairs |= set(zip(seen.tolist(), ids_of(tracker, boxes[seen]), strict=True))
    assert len(pairs) == 6
    assert {track_id for _, track_id in pairs} == set(range(1, 7))


def test_weak_detections_continue_a_track_and_start_none():
    tracker = Tracker(0.5)
    boxes = cars([[10, 0], [30, 0]])
    assert ids_of(tracker, boxes, [0.9, 0.4]) == [1, 0]
    assert [ids_of(tracker, boxes, 0.4) for _ in range(3)] == [[1, 0]] * 3
    assert [ids_of(tracker, boxes, 0.1) for _ in range(12)][-1] == [0, 0]  # the mean is too low now
    assert [ids_of(tracker, boxes, [1, 0]) for _ in range(12)][-1] == [1, 0]


def test_a_strong_detection_is_preferred_to_a_nearer_weak_one():
    tracker = Tracker(0.5)
    ids_of(tracker, cars([10, 0]))
    assert ids_of(tracker, cars([[10, 0], [10.4, 0]]), [0.2, 0.9]) == [0, 1]


def test_classes_are_kept_apart_and_have_their_own_thresholds():
    tracker = Tracker({"car": 0.7, "van": 0.2})
    assert tracker.update(cars([5, 0]), ["car"], [0.7]).track_ids.tolist() == [1]
    assert tracker.update(cars([[5, 0], [20, 0]]), ["van", "car"], [0.3, 0.3]).track_ids.tolist() == [2]
    with pytest.raises(ConfigError, match="no score threshold for 'bus'"):
        tracker.update(cars([5, 0]), ["bus"], [1])


def test_an_id_is_not_given_again():
    tracker = Tracker()
    for _ in range(5):
        ids_of(tracker, cars([5, 0]))
    for _ in range(10):
        assert len(tracker.update([], [], []).track_ids) == 0
    assert ids_of(tracker, cars([5, 0])) == [2]


def test_poses_hold_parked_cars_while_the_sensor_swerves():
    world = cars([[20 + 5 * number, 6] for number in range(5)])
    with_poses, without = Tracker(), Tracker()
    for frame in range(8):
        pose = np.eye(4)
        pose[:3, :3] = turns_about_z(np.array([0.6 * (frame % 3)]))[0]
        pose[0, 3] = 5 * frame
        boxes = world.copy()
        boxes[:, :3] = (world[:, :3] - pose[:3, 3]) @ pose[:3, :3]
        assert ids_of(with_poses, boxes, pose=pose, time=frame / 2) == [1, 2, 3, 4, 5]
        unaided = ids_of(without, boxes, time=frame / 2)
    assert unaided != [1, 2, 3, 4, 5]


@pytest.mark.parametrize("pose", [None, np.eye(4)])
def test_velocities_tell_apart_cars_that_swap_places_between_scans(pose):
    velocity = np.array([[16.0, 0], [-16, 0]])
    for given_velocity, expected in ((velocity, [1, 2]), (velocity * np.nan, [2, 1])):
        tracker = Tracker()
        ids_of(tracker, cars([[0, 0], [8, 3]], given_velocity), time=0, pose=pose)
        assert ids_of(tracker, cars([[8, 0], [0, 3]], given_velocity), time=0.5, pose=pose) == expected


def test_a_velocity_is_estimated_over_the_ground_along_the_scans_axes():
    tracker = Tracker()
    pose = np.array([[0.0, -1, 0, 4e5], [1, 0, 0, 5e6], [0, 0, 1, 0], [0, 0, 0, 1]])
    for _ in range(20):
        pose[1, 3] += 0.7
        tracks = tracker.update(cars([10, 2]), ["car"], [1], pose=pose)
    np.testing.assert_allclose(tracks.velocities, [[7, 0]], atol=0.01)


def test_the_filter_is_the_textbooks():
    rng = np.random.default_rng(0)
    ours = motion.Motion()
    ours.add(np.array([[1.0, 2]]), np.array([0.3]), np.zeros((1, 2)), np.array([False]))
    state = np.array([[1.0, 2], [0, 0]])
    covariance = np.diag([0.3, motion.GUESSED_SPEED_ERROR**2])
    for seconds in rng.uniform(0.05, 0.5, 6):
        measured = rng.normal(size=(2, 2))
        ours.advance(seconds)
        ours.observe_positions(np.array([0]), measured[:1], np.array([0.2]))
        ours.observe_velocities(np.array([0]), measured[1:])

        step = np.array([[1, seconds], [0, 1]])
        noise = motion.ACCELERATION_NOISE * np.array([[seconds**3 / 3, seconds**2 / 2], [seconds**2 / 2, seconds]])
        covariance = step @ covariance @ step.T + noise
        gain = covariance @ np.linalg.inv(covariance + np.diag([0.2, motion.MEASURED_SPEED_ERROR**2]))
        state = step @ state + gain @ (measured - step @ state)
        covariance -= gain @ covariance
    np.testing.assert_allclose([ours.position[0], ours.velocity[0]], state)
    np.testing.assert_allclose(ours.covariance[0], covariance[[0, 0, 1], [0, 1, 1]])


@pytest.mark.parametrize(
    ("changes", "problem"),
    [
        ({"boxes": np.zeros((1, 6))}, "shapes"),
        ({"names": []}, "shapes"),
        ({"scores": [np.nan]}, "not finite"),
        ({"boxes": np.zeros((1, 7))}, "not positive"),
        ({"time": 5}, "in order"),
        ({"pose": np.eye(4)}, "others have none"),
        ({"boxes": cars(np.zeros(4002)), "names": ["car"] * 2001, "scores": np.ones(2001)}, "more than 2,000"),
    ],
)
def test_bad_input_is_refused_and_leaves_the_tracks(changes, problem):
    tracker = Tracker()
    ids_of(tracker, cars([5, 0]), time=5)
    with pytest.raises(DataError, match=problem):
        tracker.update(**{"boxes": cars([5, 0]), "names": ["car"], "scores": [1], "time": 6} | changes)
    assert ids_of(tracker, cars([5, 0]), time=5.1) == [1]
