"""`pcdet show`, with a model's detections."""

import pytest

from harness.runs import pcdet

pytestmark = pytest.mark.filterwarnings("error::pcdet.inference.UnfamiliarScanWarning")


def test_show_writes_pictures_and_recordings(checkpoint, own_data, tmp_path):
    flags = own_data, "--frames", "000002", "--ckpt", checkpoint, "--out", tmp_path
    assert pcdet("show", *flags).status == 0
    assert (tmp_path / "000002.png").read_bytes()[:4] == b"\x89PNG"
    assert pcdet("show", *flags, "--rrd", tmp_path / "a.rrd").status == 0
    assert (tmp_path / "a.rrd").stat().st_size > 50_000
