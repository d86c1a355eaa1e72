import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from harness.geometry import iou, random_boxes
from pcdet.errors import ConfigError
from pcdet.evaluation import FrameBoxes, LidarMetric, evaluate_lidar
from pcdet.structures import Boxes


def along_x(places, name="a $b", scores=None):
    boxes = np.array([[x, 0, 0, 4, 2, 1, 0] for x in places]).reshape(-1, 7)
    if scores is not None:
        scores = np.array(scores)
    return FrameBoxes(boxes, np.full(len(places), name), scores)


def test_a_perfect_detector_scores_100_on_ten_objects():
    labels = [along_x([5 * i]) for i in range(10)]
    detections = [frame._replace(scores=np.ones(1)) for frame in labels]
    report = evaluate_lidar(labels, detections, ["a $b", "absent"])
    assert [report.metrics()[f"mAP{kind}"] for kind in ("", "_bev", "_3d", "_distance")] == [100] * 4
    assert "Left out, with no labels: absent" in str(report)
    assert evaluate_lidar(labels, [along_x([], scores=[])] * 10, ["a $b"]).metrics()["mAP"] == 0


def test_a_case_by_hand():
    """A hit, a second box on it, a box 1.5 m off (IoU 5/11), a hit just over a band's border, and a miss."""
    labels = along_x([10, 19.9, 30, 50], "a")
    detections = along_x([10, 10.2, 31.5, 20.1], "a", [0.9, 0.8, 0.7, 0.6])
    metrics = evaluate_lidar([labels], [detections], ["a"], LidarMetric(iou_3d={"a": 0.4}, range_bands=[20])).metrics()
    expected = {"mAP": 25 + 12.5, "a/AP_3d": 25 + 2 * 18.75, "a/AP_bev/0-20m": 50 + 100 / 3, "a/AP_bev/20m+": 0}
    assert {key: metrics[key] for key in expected} == pytest.approx(expected)
    assert metrics["a/score_threshold"] == 0.6
    assert metrics["a/labels/20m+"] == 2
    with pytest.raises(ConfigError, match="DISTANCE names b"):
        evaluate_lidar([labels], [detections], ["a"], LidarMetric(distance={"b": 1}))


@given(st.integers(0, 2**31))
def test_it_equals_a_plain_loop(seed):
    rng = np.random.default_rng(seed)
    labels = [FrameBoxes(random_boxes(rng, n), np.full(n, "a")) for n in (3, 0, 2)]
    detections = [FrameBoxes(random_boxes(rng, 4), np.full(4, "a"), rng.random(4)) for _ in labels]

    candidates = []
    for frame, (boxes, _, scores) in enumerate(detections):
        candidates += [(score, frame, tuple(box)) for box, score in zip(boxes, scores, strict=True)]
    taken = set()
    precisions = []
    for rank, (_, frame, box) in enumerate(sorted(candidates, reverse=True), 1):
        free = [(iou(box, label), (frame, i)) for i, label in enumerate(labels[frame].boxes) if (frame, i) not in taken]
        if free and max(free)[0] >= 0.1:
            taken.add(max(free)[1])
            precisions.append(len(taken) / rank)
    expected = 100 * sum(max(precisions[i:]) for i in range(len(precisions))) / 5

    metrics = evaluate_lidar(labels, detections, ["a"], LidarMetric(iou_bev=0.1)).metrics()
    assert metrics["mAP"] == pytest.approx(expected)


def test_frames_may_be_boxes_or_tuples_of_lists():
    """The car is found and the van is missed."""
    car = [10, 0, 0, 4, 2, 1, 0]
    labels = [Boxes(np.array([car]), names=np.array(["car"])), FrameBoxes([car], ["van"])]
    detections = [FrameBoxes([car], ["car"], [0.5]), FrameBoxes([], [], [])]
    assert evaluate_lidar(labels, detections, ["car", "van"]).metrics()["mAP"] == 50
