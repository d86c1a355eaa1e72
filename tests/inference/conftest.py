"""One run on a folder of one's own, which every test of a trained model here shares."""

import shutil

import pytest

from harness.init_and_check import init
from harness.runs import pcdet
from pcdet.inference import Predictor


def listing(folder):
    return sorted(path.relative_to(folder) for path in folder.rglob("*"))


@pytest.fixture(scope="session")
def run(own_data, tmp_path_factory):
    """A read-only folder is trained on for one epoch, and its config and data then go away."""
    folder = tmp_path_factory.mktemp("run")
    data = shutil.copytree(own_data, folder / "data")
    data.chmod(0o555)
    config_file = init(data, folder, "--encoder", "pillars", "--head", "anchor")

    flags = "--cfg", config_file, "--output_dir", folder, "--epochs", 1, "--device", "cpu"
    overrides = [
        *("MODEL.POST_PROCESSING.SCORE_THRESH", 0),
        *("MODEL.POST_PROCESSING.NMS_CONFIG.NMS_PRE_MAXSIZE", 30),
        *("DATA_CONFIG.MAP_CLASS_TO_KITTI", "{car: Car}"),
    ]
    result = pcdet("train", "--no_supervisor", *flags, "--set", *overrides)
    assert result.status == 0, result.output
    assert "warning" not in result.output
    assert listing(data) == listing(own_data)

    data.chmod(0o755)
    shutil.rmtree(data)
    config_file.unlink()
    return folder


@pytest.fixture(scope="session")
def checkpoint(run):
    return run / "ckpt" / "best.pth"


@pytest.fixture(scope="session")
def predictor(checkpoint):
    return Predictor.from_checkpoint(checkpoint, "cpu")
