"""Waymo, Argoverse 2 and ONCE, from the download to the leaderboard's file."""

import json
import pickle
import shutil
import tarfile
import zipfile

import numpy as np
import pytest

from harness.recordings import CONFIGS, SMALL_RANGES, source_of, write_download
from harness.runs import pcdet
from pcdet.evaluation.benchmarks import build_scorer
from pcdet.inference import Cloud, Predictor
from pcdet.io.arrow import read_feather
from pcdet.io.waymo.messages import parse
from pcdet.structures import Boxes

pytestmark = pytest.mark.filterwarnings("error::pcdet.config.settings.UnknownKeyWarning")


def labels_as_detections(source):
    return [
        Boxes(boxes, names=names, scores=np.full(len(names), 0.5, np.float32))
        for boxes, names in map(source.labels, range(len(source)))
    ]


def result_file(name, folder):
    if name == "once":
        with zipfile.ZipFile(folder / "result.zip") as archive:
            return archive.extract("result.pkl", folder)
    return folder / {"waymo": "predictions.bin", "argoverse2": "detections.feather"}[name]


@pytest.mark.parametrize(
    ("name", "labels", "perfect"),
    [
        ("waymo", ".", "OBJECT_TYPE_TYPE_PEDESTRIAN_LEVEL_2/APH"),
        ("waymo", "validation", "OBJECT_TYPE_TYPE_VEHICLE_LEVEL_1/AP"),
        ("argoverse2", "sensor/val", "PEDESTRIAN/CDS"),
        ("once", ".", "AP_Pedestrian/overall"),
    ],
)
def test_a_submission_scores_as_in_validation(tmp_path, name, labels, perfect):
    source = source_of(CONFIGS[name], write_download(name, tmp_path), training=False)
    scorer = build_scorer(source, None, {})
    detections = labels_as_detections(source)
    detections[0] = detections[0][1:] if name != "waymo" else detections[0]
    metrics = scorer.score(detections, tmp_path).metrics
    assert metrics[perfect] == pytest.approx(100 if name == "once" else 1)
    assert scorer.headline(metrics) > 0

    scorer.submit(detections, tmp_path / "out")
    files = "--labels", tmp_path / labels, "--predictions", result_file(name, tmp_path / "out")
    result = pcdet("evaluate", "--metric", name, *files, "--json", tmp_path / "metrics.json")
    assert result.status == 0, result.output
    assert json.loads((tmp_path / "metrics.json").read_text()) == pytest.approx(metrics, abs=1e-5)


def test_a_false_detection_in_a_no_label_zone_is_excused_but_not_by_openpcdet(tmp_path):
    source = source_of(CONFIGS["waymo"], write_download("waymo", tmp_path), training=False)
    detections = labels_as_detections(source)
    false = np.float32([[*source.zone_points(0)[0], 0.1, 0.1, 0.1, 0]])
    extra = Boxes(false, names=np.array(["Vehicle"]), scores=np.float32([0.9]))
    detections[0] = Boxes.concatenate([detections[0], extra])
    metrics = build_scorer(source, "waymo", {}).score(detections, tmp_path).metrics
    key = "OBJECT_TYPE_TYPE_VEHICLE_LEVEL_1/AP"
    assert (metrics[key], metrics[f"openpcdet/{key}"]) == pytest.approx((1, 0.8))
    assert build_scorer(source, "kitti", {}).score(detections, tmp_path).metrics["Car_3d/easy_R40"] > 0


def test_openpcdets_keys_give_its_argoverse2_figures(tmp_path):
    source = source_of(CONFIGS["argoverse2"], write_download("argoverse2", tmp_path), training=False)
    detections = labels_as_detections(source)
    detections[0] = detections[0][:0]
    metrics = build_scorer(source, "kitti", {}).score(detections, tmp_path).metrics
    assert metrics["openpcdet/AVERAGE_METRICS/AP"] == 1
    assert metrics["AVERAGE_METRICS/AP"] == pytest.approx(2 / 26 * 67 / 101)
    near = source_of(CONFIGS["argoverse2"], tmp_path, training=False, EVALUATE_RANGE=1)
    assert build_scorer(near, None, {}).score(detections, tmp_path).metrics["AVERAGE_METRICS/AP"] == 0


def test_onces_submission_follows_the_organisers_example(tmp_path):
    source = source_of(CONFIGS["once"], write_download("once", tmp_path), False, DATA_SPLIT={"test": "test"})
    wanted = source.frame_ids[::-2]
    (tmp_path / "example.pkl").write_bytes(pickle.dumps([{"frame_id": frame_id} for frame_id in wanted]))
    scorer = build_scorer(source, "once", {"EXAMPLE_SUBMISSION": str(tmp_path / "example.pkl")})
    scorer.submit(labels_as_detections(source), tmp_path)
    content = zipfile.Path(tmp_path / "result.zip", "result.pkl").read_bytes()
    assert [record["frame_id"] for record in pickle.loads(content)] == wanted
    assert b"numpy._core" not in content


@pytest.mark.parametrize("name", CONFIGS)
def test_prepare_train_submit_and_predict_through_the_commands(tmp_path, name):
    root = write_download(name, tmp_path / "data")
    config = "--cfg", CONFIGS[name], "--set", "DATA_CONFIG.DATA_PATH", root
    config += "DATA_CONFIG.POINT_CLOUD_RANGE", SMALL_RANGES[name]
    common = "--output_dir", tmp_path / "run", "--device", "cpu"
    checkpoint = tmp_path / "run" / "ckpt" / "best.pth"
    test_split = "DATA_CONFIG.DATA_SPLIT.test", "test"
    if name == "waymo":
        test_split += "EVALUATION.SUBMISSION", "{ACCOUNT: me@example.org, METHOD: mine}"
    for command in (
        ["prepare", *config],
        ["train", *common, "--no_supervisor", "--epochs", 1, *config],
        ["test", *common, "--ckpt", checkpoint, *config, *test_split],
    ):
        result = pcdet(*command)
        assert result.status == 0, result.output

    [folder] = (tmp_path / "run").glob("eval/**/test/**/final_result/data")
    if name == "waymo":
        with tarfile.open(folder / "submission.tar.gz") as archive:
            submission = parse("Submission", archive.extractfile(archive.next()).read())
        assert (submission.account, submission.task, submission.types) == ("me@example.org", 2, [1, 2, 4])
        assert submission.results.objects[0].context_name == "2_100_120"
    elif name == "argoverse2":
        assert set(read_feather(folder / "detections.feather", ["log_id"])["log_id"]) == {"log-2"}
    else:
        assert (folder / "result.zip").is_file()

    shutil.rmtree(root)
    predictor = Predictor.from_checkpoint(checkpoint, "cpu")
    points, _ = predictor.place(Cloud.from_columns(np.array([[1, 2, 0, 3.0]])))
    assert points[0].tolist() == pytest.approx([1, 2, 0, np.tanh(3), 0] if name == "waymo" else [1, 2, 0, 3])
    assert predictor.detect(points, np.zeros(3), None).boxes.shape[1] == 7
