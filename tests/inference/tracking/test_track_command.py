"""`pcdet track`, on each kind of input."""

import json

import numpy as np
import pytest

from harness.runs import pcdet
from pcdet.datasets.custom.project import read_project
from pcdet.structures.geometry import wrap_angle


def write_predictions(folder, frames, scans=None):
    """Each frame is a list of (score, box)."""
    folder.mkdir(parents=True)
    for number, found in enumerate(frames):
        objects = [{"name": "traffic cone", "score": score, "box": list(box)} for score, box in found]
        content = {"format_version": 1, "scan": f"{scans or 'scans'}/{number}.npy", "objects": objects}
        (folder / f"{number}.json").write_text(json.dumps(content))
    return folder


def objects_in(folder, count):
    return [json.loads((folder / f"{number}.json").read_text())["objects"] for number in range(count)]


def turning_car(number):
    """Its heading passes pi."""
    return np.array([10 + number, 2, -1, 4, 2, 1.5, wrap_angle(2.9 + 0.05 * number)])


def flawed_drive():
    frames = [[(0.9, turning_car(number))] for number in range(12)]
    frames[0][0][1][6] -= np.pi
    frames[2][0][1][3] = 5
    frames[4] = frames[5] = []
    frames[7].append((0.95, [30, -9, -1, 4, 2, 1.5, 0]))
    return frames


def test_online_tracks_keep_the_boxes_and_offline_ones_mend_them(tmp_path):
    source = write_predictions(tmp_path / "found", flawed_drive())
    assert pcdet("track", source, "--out", tmp_path / "online").status == 0
    online = objects_in(tmp_path / "online", 12)
    assert [[entry["track_id"] for entry in frame] for frame in online[3:9]] == [[1], [], [], [1], [1, 2], [1]]
    assert online[2][0]["box"][3] == 5

    assert pcdet("track", source, "--out", tmp_path / "offline", "--offline").status == 0
    for number, [entry] in enumerate(objects_in(tmp_path / "offline", 12)):
        assert entry["track_id"] == 1
        np.testing.assert_allclose(entry["box"], turning_car(number), atol=1e-3)


def test_a_gap_is_filled_in_the_world_and_in_the_boxes_unit(tmp_path):
    sensor_x = 1000 * np.array([0, 1, 2, 9, 4, 5.0])
    frames = [[(0.9, [20_000 - x, 0, 0, 4000, 2000, 1500, 0])] for x in sensor_x]
    source = write_predictions(tmp_path / "found", [*frames[:3], [], *frames[4:]])
    (tmp_path / "poses.txt").write_text("".join(f"{time} {x} 0 0 0 0 0 1\n" for time, x in enumerate(sensor_x)))
    flags = "--offline", "--unit", "mm", "--poses", tmp_path / "poses.txt"
    assert pcdet("track", source, "--out", tmp_path / "out", *flags).status == 0
    np.testing.assert_allclose(objects_in(tmp_path / "out", 6)[3][0]["box"], frames[3][0][1], atol=1e-3)


@pytest.mark.parametrize("name", ["text", "sustechpoints", "labelcloud", "supervisely", "openlabel", "xtreme1"])
def test_each_label_format_reads_back_with_its_ids(tmp_path, name):
    (tmp_path / "project/points").mkdir(parents=True)
    boxes = [turning_car(0), turning_car(9)]
    for number in range(2):
        np.save(tmp_path / f"project/points/{number}.npy", np.ones((5, 4)))
    frames = [[(0.9, box) for box in order] for order in (boxes, boxes[::-1])]
    source = write_predictions(tmp_path / "found", frames, tmp_path / "project/points")
    result = pcdet("track", source, "--out", tmp_path / "project/labels", "--format", name)
    assert result.status == 0, result.output
    first, second = (frame.labels for frame in read_project(tmp_path / "project").frames)
    assert first.names.tolist() == ["traffic cone"] * 2
    assert first.track_ids.tolist() == second.track_ids[::-1].tolist()
    assert len(set(first.track_ids)) == 2


def kitti_sequence(folder, rescale):
    """Two cars that last, among weaker clutter. The image box of a car is its frame's number."""
    rng = np.random.default_rng(0)
    lines = []
    for frame in range(40):
        rows = [(x, 10 + frame / 2, rng.uniform(4, 9)) for x in (-3, 3) if (frame, x) != (20, 3)]
        rows += [(rng.uniform(10, 90), rng.uniform(0, 90), rng.uniform(-2, 2)) for _ in range(3)]
        for x, z, score in rows:
            lines.append(f"{frame} -1 Car 0 0 0.1 {frame} 0 500 90 1.5 1.8 4 {x} 1.7 {z} 0.3 {rescale(score)}")
    folder.mkdir()
    (folder / "0003.txt").write_text("\n".join(sorted(lines)))
    return folder


@pytest.mark.parametrize("rescale", [float, np.exp, lambda score: score / 100 - 5])
def test_kittis_files_are_tracked_whatever_the_scale_of_their_scores(tmp_path, rescale):
    source = kitti_sequence(tmp_path / "found", rescale)
    result = pcdet("track", source, "--out", tmp_path / "out", "--offline")
    assert "2 tracks with 80 boxes" in result.output
    rows = np.loadtxt(tmp_path / "out/0003.txt", usecols=[0, 1, *range(3, 18)])
    for frame, track_id, *numbers, score in rows:
        x = {rows[0, 1]: rows[0, 12], rows[1, 1]: rows[1, 12]}[track_id]
        assert numbers == pytest.approx([0, 0, 0.1, frame, 0, 500, 90, 1.5, 1.8, 4, x, 1.7, 10 + frame / 2, 0.3])
        assert rescale(4) <= score <= rescale(9)

    assert "add --overwrite" in pcdet("track", source, "--out", tmp_path / "out").output
    flags = "--overwrite", "--score_threshold", rescale(10)
    assert "0 tracks" in pcdet("track", source, "--out", tmp_path / "out", *flags).output


def test_a_nuscenes_submission(tmp_path):
    samples = [
        {"token": f"{scene}{number}", "scene_token": scene, "timestamp": 10**15 + 500_000 * number}
        for number in (2, 0, 1)
        for scene in "ab"
    ]
    (tmp_path / "sample.json").write_text(json.dumps(samples))
    results = {}
    for sample in samples:
        token = sample["token"]
        box = {"sample_token": token, "translation": [600 + 9.0 * int(token[1]), 900, 1], "size": [2, 4.5, 1.5]}
        box |= {"rotation": [0.8, 0, 0, 0.6], "velocity": [18, 0], "detection_score": 0.5, "attribute_name": ""}
        results[token] = [box | {"detection_name": name} for name in ("barrier", "car")]
    (tmp_path / "results.json").write_text(json.dumps({"results": results}))
    result = pcdet("track", tmp_path / "results.json", "--tables", tmp_path, "--out", tmp_path / "out")
    assert result.status == 0, result.output

    tracked = json.loads((tmp_path / "out/results_tracking.json").read_text())["results"]
    assert tracked.keys() == results.keys()
    for token, [box] in tracked.items():
        for key in ("translation", "size", "rotation", "velocity"):
            assert box.pop(key) == pytest.approx(results[token][1][key])
        assert box.pop("tracking_id") == {"a": "0-1", "b": "1-1"}[token[0]]
        assert box == {"sample_token": token, "tracking_name": "car", "tracking_score": 0.5}


@pytest.mark.parametrize(
    ("name", "content", "flags", "message"),
    [
        ("0.json", "[]", (), "0.json: "),
        ("0.json", '{"format_version": 2}', (), "later pcdet"),
        (
            "0.json",
            '{"format_version": 1, "scan": "0.bin", "objects": []}',
            ("--format", "kitti"),
            "no place for track",
        ),
        ("0.txt", "0 -1 Car 0 0 0 0 0 9 9 1 1 1 0 0 9 0", (), "0.txt:1: "),
        ("0.txt", "1e9 -1 Car 0 0 0 0 0 9 9 1 1 1 0 0 9 0 1", (), "count the frames"),
        ("0.txt", "0 -1 Car 0 0 0 0 0 9 9 -1 -1 -1 0 0 9 0 1", (), "no size in 3D"),
        ("0.txt", "", ("--unit", "mm"), "--unit does not apply"),
        ("0.png", "", (), "neither"),
    ],
)
def test_bad_input_gets_a_message(tmp_path, name, content, flags, message):
    (tmp_path / name).write_text(content)
    result = pcdet("track", tmp_path, "--out", tmp_path / "out", *flags)
    assert (result.status, message in result.output) == (1, True), result.output
    assert not (tmp_path / "out").exists()
