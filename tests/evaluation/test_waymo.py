"""Waymo's metric against a slow one that matches anew at each cut-off, and against the official figures."""

import json
import math
import tarfile

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.optimize import linear_sum_assignment

from harness.geometry import iou
from harness.runs import pcdet
from harness.waymo_files import Object, objects_entry
from pcdet.errors import DataError
from pcdet.evaluation.waymo import metric
from pcdet.evaluation.waymo.matching import assignment_changes
from pcdet.io.waymo import objects as objects_file
from pcdet.io.waymo.messages import parse
from pcdet.io.waymo.objects import WaymoObjects, read_objects_file, write_submission

BOX = [10, 0, 1, 1, 1, 2, 0]
KEY = "OBJECT_TYPE_TYPE_PEDESTRIAN_LEVEL_{}/{}"


@given(st.integers(0, 2**31), st.floats(0.1, 1))
def test_the_assignment_is_the_best_after_each_detection(seed, density):
    rng = np.random.default_rng(seed)
    weights = rng.integers(5, 11, (9, 6)) * (rng.random((9, 6)) < density)
    detections, labels = np.nonzero(weights)
    first_pairs = np.searchsorted(detections, np.arange(10))
    order = rng.permutation(9).astype(np.int32)
    pairs, signs, causes = assignment_changes(
        order, first_pairs, labels.astype(np.int32), detections.astype(np.int32), weights[detections, labels], 6
    )
    for count in range(1, 10):
        so_far = np.isin(causes, order[:count])
        is_matched = np.bincount(pairs[so_far], signs[so_far], len(labels))
        assert set(is_matched) <= {0, 1}
        assert len(set(labels[is_matched > 0])) == len(set(detections[is_matched > 0])) == is_matched.sum()
        present = weights[order[:count]]
        assert weights[detections, labels] @ is_matched == present[linear_sum_assignment(present, True)].sum()


def pedestrians(boxes, **fields):
    objects = WaymoObjects.zeros(len(boxes))
    objects.boxes[:], objects.types[:], objects.num_points[:] = np.reshape(boxes, (-1, 7)), 2, 9
    for name, values in fields.items():
        getattr(objects, name)[:] = values
    return objects


@settings(max_examples=8)
@given(st.integers(0, 2**31))
def test_the_counts_in_a_crowd_are_those_of_matching_anew(seed):
    rng = np.random.default_rng(seed)

    def crowd(count):
        return BOX + rng.uniform(-1, 1, (count, 7)) * [0.4, 0.2, 0.1, 0.1, 0.1, 0.1, 3]

    labels = pedestrians(crowd(6), num_points=rng.integers(1, 12, 6), frames=rng.integers(2, size=6))
    fields = {"scores": rng.integers(101, size=12) * 0.01, "in_no_label_zone": rng.random(12) < 0.3}
    detections = pedestrians(crowd(12), frames=rng.integers(2, size=12), **fields)
    ious = np.array([[iou(a, b, with_height=True) for b in labels.boxes] for a in detections.boxes])
    ious *= (ious >= 0.5) & (detections.frames[:, None] == labels.frames)

    counts, _ = metric._count(labels, detections)
    for step in range(101):
        takes_part = detections.scores >= np.float32(step * 0.01)
        rows, columns = linear_sum_assignment(ious * takes_part[:, None], maximize=True)
        is_match = (ious[rows, columns] > 0) & takes_part[rows]
        rows, columns = rows[is_match], columns[is_match]
        turns = np.arccos(np.cos(detections.boxes[rows, 6] - labels.boxes[columns, 6]))
        false = np.delete(takes_part & ~detections.in_no_label_zone, rows).sum()
        misses = np.delete(labels.num_points, columns)
        expected = [len(rows), (1 - turns / math.pi).sum(), false, (misses > 5).sum(), len(misses)]
        assert [values[2, step] for values in counts] == pytest.approx(expected)


def test_figures_by_hand():
    far = [29.95, 0, 0, 1, 1, 2, 0]
    labels = pedestrians([BOX, far, [20, 0, 1, 1, 1, 2, 0], [15, 0, 1, 1, 1, 2, 0]], num_points=[9, 9, 3, 0])
    found = pedestrians([[*BOX[:6], math.pi], [30.05, *far[1:]]], scores=0.9)
    metrics = metric.evaluate_waymo(labels, found)
    assert [metrics[KEY.format(*key)] for key in ((1, "AP"), (1, "APH"), (2, "AP"))] == pytest.approx([1, 0.5, 2 / 3])
    assert metrics["RANGE_TYPE_PEDESTRIAN_[0, 30)_LEVEL_1/AP"] == pytest.approx(0.5)
    assert metrics["RANGE_TYPE_PEDESTRIAN_[30, 50)_LEVEL_1/AP"] == 0
    assert metrics["OBJECT_TYPE_ALL_NS_LEVEL_1/AP"] == pytest.approx(1 / 3)
    assert set(metric.evaluate_waymo(labels, pedestrians([])).values()) == {0}


def test_a_gap_in_recall_is_bridged_at_the_lower_precision_but_for_one_step():
    area = metric._area(np.array([0.5, 1.0]), np.array([1.0, 0.5]))
    assert area == pytest.approx(0.5 * 1 + 0.05 * 0.75 + 0.45 * 0.5)


@given(st.integers(1, 400))
def test_a_file_is_read_alike_in_pieces_of_any_size(tmp_path_factory, piece_bytes):
    path = tmp_path_factory.mktemp("objects") / "a.bin"
    label = Object("Cyclist", [1, 2, 3, 4, 5, 6, 0.5], num_points=7, difficulty=2, track_id="x" * 90)
    path.write_bytes(objects_entry("a", 5, label) + objects_entry("b", 5, label, 0.25, True) * 3)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(objects_file, "_PIECE_BYTES", piece_bytes)
        objects = read_objects_file(path, frame_numbers := {})
    assert frame_numbers == {("a", 5): 0, ("b", 5): 1}
    assert [values[-1].tolist() for values in objects] == [1, 4, label.box, 0.25, True, 7, 2]
    assert objects.scores.tolist() == [1, 0.25, 0.25, 0.25]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (objects_entry("a", 5, Object("Sign", BOX))[:-1], "cut off"),
        (b"Car 0 0", "no objects"),
        (b"\x0a\x01\xff", "damaged"),
    ],
)
def test_a_file_of_another_kind_is_refused(tmp_path, content, message):
    (tmp_path / "a.bin").write_bytes(content)
    with pytest.raises(DataError, match=message):
        read_objects_file(tmp_path / "a.bin", {})


def test_detections_of_other_frames_are_refused(tmp_path):
    (tmp_path / "labels.bin").write_bytes(objects_entry("a", 5000, Object("Sign", BOX)))
    (tmp_path / "found.bin").write_bytes(objects_entry("a", 5, Object("Sign", BOX), 0.5))
    result = pcdet(
        "evaluate", "--metric=waymo", "--labels", tmp_path / "labels.bin", "--predictions", tmp_path / "found.bin"
    )
    assert result.status == 1
    assert "none of its frames" in result.output


def test_a_submission_deals_its_objects_among_four_whole_messages(tmp_path):
    write_submission(tmp_path / "a.tar.gz", pedestrians([BOX] * 3, scores=[0.25, 0.5, 1]), [("a", 5)], method="mine")
    with tarfile.open(tmp_path / "a.tar.gz") as archive:
        shards = [parse("Submission", archive.extractfile(member).read()) for member in archive]
    assert [shard.method for shard in shards] == ["mine"] * 4
    assert [[entry.score for entry in shard.results.objects] for shard in shards] == [[0.25], [0.5], [1], []]


def test_the_official_figures(shared, monkeypatch):
    monkeypatch.setattr(metric, "_BOXES_AT_ONCE", 700)
    folder = shared / "data" / "waymo" / "metric"
    frame_numbers = {}
    labels, found = (
        read_objects_file(folder / name, frame_numbers) for name in ("ground_truths.bin", "predictions.bin")
    )
    variants = {"official": found, "without_nlz": found._replace(in_no_label_zone=found.in_no_label_zone & False)}
    for variant, rows in json.loads((folder / "expected.json").read_text()).items():
        metrics = metric.evaluate_waymo(labels, variants[variant])
        expected = {f"{name}/{figure}": value for name, row in rows.items() for figure, value in row.items()}
        assert {key: metrics[key] for key in expected} == pytest.approx(expected, abs=1e-5)


def test_a_submission_of_waymos_own_packer_has_the_same_fields(shared):
    folder = shared / "data" / "waymo" / "metric"
    theirs = parse("Submission", (folder / "submission_example.bin").read_bytes())
    expected = json.loads((folder / "submission_example.json").read_text())
    assert (theirs.account, theirs.method) == (expected["account_name"], expected["unique_method_name"])
    assert (theirs.task, theirs.sensors, theirs.types) == (2, expected["sensor_type"], expected["object_types"])
    assert (
        theirs.results.objects[0].label.box.width
        == expected["inference_results"]["objects"][0]["object"]["box"]["width"]
    )
