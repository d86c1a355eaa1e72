"""`report.html`, and `pcdet evaluate --metric lidar`."""

import json
import pickle
from html.parser import HTMLParser

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from harness.runs import pcdet
from pcdet.datasets.custom.project import read_project
from pcdet.evaluation.report.analysis import analyse
from pcdet.evaluation.report.page import EvaluatedFrames, write_report
from pcdet.inference import Prediction
from pcdet.io.event_files import read_curves
from pcdet.io.kitti_labels import format_objects
from pcdet.structures import Boxes
from pcdet.training.diagnostics.tensorboard_logger import TensorBoardLogger


def row_of(xs, names, scores=None, **changes):
    boxes = np.array([[x, 0, 0, 4, 2, 1.5, 0] for x in xs], float).reshape(-1, 7)
    boxes[:, 3] += changes.get("longer", 0)
    boxes[:, 6] += changes.get("turned", 0)
    return Boxes(boxes, names=np.array(names, str), scores=None if scores is None else np.array(scores))


class Page(HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.tags, self.texts, self.links = [], [], []
        self.feed(path.read_text())

    def handle_starttag(self, tag, attributes):
        self.tags.append(tag)
        self.links += [value for name, value in attributes if name in ("src", "href")]

    def handle_data(self, text):
        self.texts.append(text)


def drive(car="car"):
    """Six cars are found, one of them backwards. One is missed, a van is called a car, and a car has no label."""
    labels = [row_of([5, 15, 25, 35], [car] * 4), row_of([5, 15, 25, 35, 45], [car, car, car, "van", "tram"])]
    first = row_of([5, 15, 25, 35], [car] * 4, [0.9, 0.8, 0.7, 0.6], longer=0.2, turned=[np.pi, 0, 0, 0])
    second = row_of([5, 15, 35, 45, 60, 70], [car] * 6, [0.5, 0.4, 0.95, 0.93, 0.99, 0.1], longer=0.2)
    return labels, [first, second]


def test_each_kind_of_mistake_is_told_apart():
    analysis = analyse(*drive(), ["car", "van"])
    assert analysis.thresholds == {"car": 0.4, "van": 0.3}
    assert analysis.confusion().tolist() == [[6, 0, 1], [1, 0, 0], [1, 0, 0], [1, 0, 0]]
    assert analysis.mistakes_by_frame(2).tolist() == [0, 3]
    np.testing.assert_allclose(analysis.box_errors("car")[1:], np.tile([0, 0, 0, 0.2, 0, 0, 0], (5, 1)), atol=1e-9)
    suspects = [(analysis.detections.scores[row], reason) for row, reason in analysis.suspects()]
    assert suspects == [(0.99, "no label"), (0.95, "another class"), (0.9, "the opposite heading")]


@given(st.integers(0, 2**31))
def test_every_label_and_detection_is_counted_once(seed):
    rng = np.random.default_rng(seed)

    def frame(count):
        return row_of(rng.uniform(0, 30, count), rng.choice(["a", "b", "c"], count), rng.random(count))

    labels, detections = ([frame(count) for count in rng.integers(6, size=3)] for _ in range(2))
    analysis = analyse(labels, detections, ["a", "b"])
    counts = analysis.confusion()
    assert counts.min() >= 0
    for position, name in enumerate("ab"):
        assert counts[position].sum() == sum((frame.names == name).sum() for frame in labels)
        kept = [(frame.names == name) & (frame.scores >= analysis.thresholds[name]) for frame in detections]
        assert counts[:, position].sum() == sum(map(np.sum, kept))


def test_the_page_stands_alone_and_names_stay_text(tmp_path):
    name = '</title></svg><script>alert("&")</script> é'
    points = np.array([[5.0, 0, 0]] * 7 + [[np.nan] * 3])
    frames = EvaluatedFrames(["a", name], *drive(name), [name, "van"], lambda _: points)
    write_report(tmp_path / "a.html", name, name, frames, {name: np.array([[1, 2.0]])})
    page = Page(tmp_path / "a.html")
    assert "script" not in page.tags
    assert [link[:15] for link in page.links] == ["data:image/png;"]
    assert any(text.startswith(f"{name}: 3 mistakes") for text in page.texts)
    by_points = page.texts[page.texts.index("500 or more") :]
    assert by_points[1:4] == [name, "80% of 5", "100% of 2"]


def test_a_runs_report_has_its_curves(clean_run):
    page = Page(clean_run.output / "report.html")
    assert {"loss", "precision", "Confusion"} <= set(page.texts)
    assert page.texts.count("step") == 2


def test_curves_follow_a_run_that_went_back_and_was_killed(tmp_path):
    logger = TensorBoardLogger(tmp_path)
    for step in (1, 2, 3, 4):
        logger.add({"loss": step, "other": 0}, step)
    logger.go_back(1)
    for step, loss in ((2, 7), (3, np.nan), (5, 1)):
        logger.add({"loss": loss}, step)
    logger.close()
    [file] = tmp_path.iterdir()
    file.write_bytes(file.read_bytes()[:-9])
    assert {tag: curve.tolist() for tag, curve in read_curves(tmp_path, ["loss", "ap"]).items()} == {
        "loss": [[1, 1], [2, 7]]
    }


def write_predictions(form, frames, folder):
    """Every label, and in each frame a weaker false box."""
    folder.mkdir()
    records = []
    for frame in frames:
        boxes = np.vstack([[[90, 90, 0, 4, 2, 1, 0]], frame.labels.boxes])
        names = np.array([name.upper() for name in [frame.labels.names[0], *frame.labels.names]])
        scores = np.array([0.1] + [0.9] * len(frame.labels.names))
        file = folder / f"{frame.frame_id}.txt"
        records.append({"frame_id": frame.frame_id, "boxes_lidar": boxes, "name": names, "score": scores})
        if form == "json":
            Prediction(boxes, names, scores).save(file.with_suffix(".json"))
        elif form == "kitti":
            file.write_text(format_objects(frame.camera.objects(boxes, names, scores), scored=True))
        else:
            lines = [
                ",".join(map(str, [*box, name, score])) for box, name, score in zip(boxes, names, scores, strict=True)
            ]
            file.write_text("\n".join([f"x,y,z,l,w,h,yaw,class,{form}", *lines]))
    (folder.parent / "result.pkl").write_bytes(pickle.dumps(records))
    return folder.parent / "result.pkl" if form == "pkl" else folder


@pytest.mark.parametrize("form", ["json", "score", "remark", "pkl", "kitti"])
@pytest.mark.parametrize("with_scans", [True, False])
def test_any_labels_are_scored_against_any_predictions(own_data, scenes, tmp_path, form, with_scans):
    root, labels = (scenes, scenes / "training/label_2") if form == "kitti" else (own_data, own_data / "labels")
    frames = read_project(root).labelled
    predictions = write_predictions(form, frames, tmp_path / "found")
    command = "evaluate", "--metric", "lidar", "--labels", root if with_scans else labels, "--predictions", predictions
    result = pcdet(*command, "--json", tmp_path / "out/scores.json")
    assert result.status == 0, result.output
    has_scores = form != "remark"
    assert ("no scores" not in result.output) == has_scores
    assert (json.loads((tmp_path / "out/scores.json").read_text())["mAP"] == pytest.approx(100)) == has_scores
    assert ("500 or more" in Page(tmp_path / "out/report.html").texts) == with_scans


def test_a_frame_without_a_prediction_is_not_passed_over(own_data, tmp_path):
    frames = read_project(own_data).labelled[:1]
    predictions = write_predictions("json", frames, tmp_path / "found")
    command = "evaluate", "--metric", "lidar", "--labels", own_data, "--predictions", predictions
    command += "--report", tmp_path / "a.html"
    assert "have no predictions" in pcdet(*command).output
    (tmp_path / "val.txt").write_text(frames[0].frame_id)
    assert "mAP 100.00" in pcdet(*command, "--split", tmp_path / "val.txt").output
