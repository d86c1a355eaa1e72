import gc
import os
import shutil
from pathlib import Path

import pytest
import torch
from hypothesis import HealthCheck, settings

from harness.runs import Runner
from pcdet.datasets.simulated import camera_layout, custom_layout, kitti_layout, nuscenes_layout
from pcdet.ops import use_backend

# Triton reads this when a kernel is defined. `make gpu-check` runs the kernels on a GPU.
os.environ["TRITON_INTERPRET"] = "1"

settings.register_profile(
    "quick", max_examples=40, derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("quick")


def pytest_collection_finish():
    """The guard collects garbage after each lack of memory, and need not walk all that the tests have imported."""
    gc.freeze()


@pytest.fixture(scope="session", autouse=True)
def isolated(tmp_path_factory):
    """One thread, as in the processes that tests start. Nothing reaches the user's cache or the network."""
    torch.set_num_threads(1)
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("OMP_NUM_THREADS", "1")
        patch.setenv("PCDET_CACHE_DIR", str(tmp_path_factory.mktemp("cache")))
        patch.setenv("PCDET_SPLITS_URL", tmp_path_factory.mktemp("no_splits").as_uri())
        patch.setenv("HF_HUB_OFFLINE", "1")
        yield


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.fixture(params=["cpu", "torch"])
def backend(request):
    with use_backend(request.param):
        yield request.param


@pytest.fixture(scope="session")
def shared():
    """Real data and OpenPCDet's reference values, which cannot ship with the project."""
    if not os.environ.get("PCDET_TEST_DATA"):
        pytest.skip("PCDET_TEST_DATA is not set")
    return Path(os.environ["PCDET_TEST_DATA"]).resolve()


@pytest.fixture(scope="session")
def scenes(tmp_path_factory):
    """Eight training and four validation frames. Do not change them; `kitti` is a copy."""
    root = tmp_path_factory.mktemp("data") / "scenes"
    kitti_layout.write_dataset(root, train=8, val=4)
    return root


@pytest.fixture(scope="session")
def drives(tmp_path_factory):
    """Six training and four validation samples in nuScenes' layout. Do not change them."""
    nuscenes_layout.write_dataset(root := tmp_path_factory.mktemp("data") / "drives", train=6, val=4)
    return root


@pytest.fixture(scope="session")
def own_data(tmp_path_factory):
    """Twenty frames in `points/` and `labels/`. Do not change them."""
    custom_layout.write_dataset(root := tmp_path_factory.mktemp("data") / "own", train=16, val=4)
    return root


@pytest.fixture(scope="session")
def coloured_cars(tmp_path_factory):
    """Four training and two validation frames with two cameras. Do not change them; `camera_data` is a copy."""
    camera_layout.write_dataset(root := tmp_path_factory.mktemp("data") / "coloured", train=4, val=2)
    return root


@pytest.fixture
def camera_data(coloured_cars, tmp_path):
    return Path(shutil.copytree(coloured_cars, tmp_path / "coloured"))


@pytest.fixture
def kitti(scenes, tmp_path):
    return Path(shutil.copytree(scenes, tmp_path / "kitti", ignore=shutil.ignore_patterns("pcdet_prepared")))


@pytest.fixture
def two_frames(kitti):
    for split, frames in {"train": "000000\n000001", "val": "000008"}.items():
        (kitti / "ImageSets" / f"{split}.txt").write_text(frames)
    return kitti


@pytest.fixture
def runner(scenes, tmp_path):
    with Runner(scenes, tmp_path) as runner:
        yield runner


@pytest.fixture(scope="session")
def clean_run(scenes, tmp_path_factory):
    """Three undisturbed epochs of four steps. It also leaves every CPU kernel compiled."""
    with Runner(scenes, tmp_path_factory.mktemp("clean")) as runner:
        assert runner.train("--val_interval", 0, validate=True).status == 0
        return runner
