import json
import math
import re
import tarfile

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from harness.runs import pcdet
from pcdet.evaluation import evaluate_kitti
from pcdet.io.kitti_labels import NO_OBJECTS, KittiObjects


def box(name="Car", slot=0, score=-1.0, shift=0.0, lift=0.0, pixels=50, occluded=0, alpha=0.0):
    """Objects in different slots are far apart, in the image and in space."""
    outline = [200 * slot, 0, 200 * slot + 100, pixels]
    values = [0, occluded, alpha, *outline, 1.5, 2, 4, 10 * slot + shift, 1.5 - lift, 20, 0, score]
    return KittiObjects(np.array([name]), np.array([values], float))


def score(labels, detections, frames=80):
    """The same frame many times over."""
    label_frames = [KittiObjects.concatenate(labels)] * frames
    detection_frames = [KittiObjects.concatenate(detections)] * frames
    return evaluate_kitti(label_frames, detection_frames, ["Car"]).metrics()


@pytest.mark.parametrize(
    ("labels", "detections", "expected"),
    [
        pytest.param([], [], {"3d": 100, "bev": 100, "image": 100, "aos": 100}, id="perfect"),
        pytest.param([box(slot=1)], [], {"3d": 50}, id="half are missed"),
        pytest.param([], [box(slot=1, score=0.9)], {"3d": 50, "image": 50}, id="a confident false one"),
        pytest.param([], [box(slot=1, score=0.1)], {"3d": 100}, id="an unsure false one"),
        pytest.param([], [box(score=0.5)], {"3d": 50}, id="found twice"),
        pytest.param([box("Van", 1)], [box(slot=1, score=0.9)], {"3d": 100}, id="a van"),
        pytest.param([box("Truck", 1)], [box(slot=1, score=0.9)], {"3d": 50}, id="a truck"),
        pytest.param([box(slot=1, occluded=2)], [], {"3d": 100}, id="a hard label"),
        pytest.param([box(slot=1, pixels=25)], [], {"3d": 100}, id="a small label"),
        pytest.param([], [box(slot=1, score=0.9, pixels=24)], {"3d": 100}, id="a small detection"),
        pytest.param([box("DontCare", 1)], [box(slot=1, score=0.9)], {"3d": 50, "image": 100}, id="don't care"),
        pytest.param([box(slot=1)], [box(slot=1, score=0.5, shift=1)], {"bev": 25, "bev_loose": 100}, id="IoU 0.6"),
        pytest.param([box(slot=1)], [box(slot=1, score=0.5, lift=0.5)], {"bev": 100, "3d": 25}, id="too high"),
        pytest.param([box(slot=1)], [box(slot=1, score=0.5, alpha=math.pi)], {"image": 100, "aos": 50}, id="reversed"),
    ],
)
def test_cases_by_hand(labels, detections, expected):
    """Each is added to one car that is found with a score of 0.5."""
    metrics = score([box(), *labels], [box(score=0.5), *detections])
    assert {kind: metrics[f"Car_{kind}/moderate_R40"] for kind in expected} == pytest.approx(expected)


def test_a_small_set_scores_under_100_and_says_so():
    report = evaluate_kitti([box()] * 10, [box(score=0.5)] * 10, ["Car"])
    assert report.metrics()["Car_3d/easy_R40"] == pytest.approx(22.5)
    assert "fewer than 41" in str(report)


def test_nothing_at_all_scores_0():
    assert set(score([box()], []).values()) == set(score([], [box(score=1)]).values()) == {0}
    assert set(evaluate_kitti([NO_OBJECTS], [NO_OBJECTS], ["Car"]).metrics().values()) == {0}


@given(st.integers(0, 2**31))
def test_the_order_of_frames_and_the_scale_of_scores_do_not_matter(seed):
    rng = np.random.default_rng(seed)
    labels = []
    guesses = []  # for each frame, each detection's slot, score and shift
    for _ in range(12):
        labels.append(KittiObjects.concatenate([box(slot=slot) for slot in range(rng.integers(4))]))
        guesses.append([(rng.integers(3), rng.random(), rng.random()) for _ in range(rng.integers(4))])

    def detections(power):
        frames = []
        for frame in guesses:
            objects = [box("Car", slot, confidence**power, shift) for slot, confidence, shift in frame]
            frames.append(KittiObjects.concatenate(objects))
        return frames

    expected = evaluate_kitti(labels, detections(1), ["Car"]).metrics()
    assert evaluate_kitti(labels[::-1], detections(3)[::-1], ["Car"]).metrics() == pytest.approx(expected)


def read_openpcdets_table(text):
    """Under pcdet's keys. Each class has four blocks, of which the last two are the loose ones."""
    metrics = {}
    blocks = re.findall(r"(\w+) AP(_R40)?@.*\n((?:.* AP:.*\n?){4})", text)
    for number, (name, r40, lines) in enumerate(blocks):
        loose = ["", "", "_loose", "_loose"][number % 4]
        recalls = r40 or "_R11"
        for kind, figures in re.findall(r"(\w+) +AP:(.*)", lines.replace("bbox", "image")):
            for level, figure in zip(("easy", "moderate", "hard"), figures.split(","), strict=True):
                metrics[f"{name}_{kind}{loose}/{level}{recalls}"] = float(figure)
    return metrics


def test_the_validation_split_scores_as_in_openpcdet(shared, tmp_path):
    folder = shared / "data" / "kitti_val"
    with tarfile.open(folder / "labels_and_detections.tar.xz") as files:
        files.extractall(tmp_path, filter="data")
    folders = "--labels", tmp_path / "label_2", "--predictions", tmp_path / "detections"
    assert pcdet("evaluate", "--metric", "kitti", *folders, "--json", tmp_path / "a.json").status == 0

    expected = read_openpcdets_table((folder / "expected.txt").read_text())
    expected |= json.loads((folder / "expected.json").read_text())
    assert json.loads((tmp_path / "a.json").read_text()) == pytest.approx(expected, abs=0.01)
