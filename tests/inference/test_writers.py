"""The files of `pcdet predict`."""

import json
import shutil

import numpy as np
import pytest

from harness.runs import pcdet
from pcdet.datasets.custom.project import read_project
from pcdet.errors import DataError
from pcdet.inference.writers import find_scans

pytestmark = pytest.mark.filterwarnings("error::pcdet.inference.UnfamiliarScanWarning")


@pytest.mark.parametrize("file_format", ["text", "sustechpoints", "labelcloud", "supervisely"])
def test_prelabels_read_back_and_are_never_overwritten(checkpoint, predictor, own_data, tmp_path, file_format):
    (tmp_path / "points").mkdir()
    scan = shutil.copy(own_data / "points" / "000001.npy", tmp_path / "points")
    command = ["predict", "--ckpt", checkpoint, tmp_path / "points", "--out", tmp_path / "labels"]
    command += ["--format", file_format, "--score_threshold", 0]
    assert pcdet(*command).status == 0
    assert pcdet(*command).status == 1
    assert pcdet(*command, "--overwrite").status == 0
    np.testing.assert_allclose(read_project(tmp_path).frames[0].labels.boxes, predictor(scan).boxes, atol=1e-4)


def test_a_bad_scan_does_not_stop_the_others(checkpoint, own_data, tmp_path):
    (tmp_path / "a.pcd").write_text("damaged")
    scans = tmp_path / "a.pcd", own_data / "points" / "000001.npy"
    for _ in range(2):  # an earlier prediction may be replaced
        result = pcdet("predict", "--ckpt", checkpoint, *scans, "--out", tmp_path)
        assert result.status == 1
        assert "a.pcd: the header has no end" in result.output
    objects = json.loads((tmp_path / "000001.json").read_text())["objects"]
    assert objects[0].keys() == {"name", "score", "box"}


def test_scans_of_one_name_never_share_a_result_file(tmp_path):
    scans = [tmp_path / name for name in ("one/a.bin", "one/a.pcd", "two/a.pcd")]
    for scan in scans:
        scan.parent.mkdir(exist_ok=True)
        scan.touch()
    assert find_scans([scans[0], scans[1], scans[0]]) == {"a": scans[0], "a_pcd": scans[1]}
    with pytest.raises(DataError, match="has the same name"):
        find_scans(scans)
