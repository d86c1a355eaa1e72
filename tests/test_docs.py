"""The manual's examples run as they are printed."""

import re
import runpy
import shutil

import pytest
import torch

from harness.runs import ROOT, tiny_batch, tiny_experiment
from pcdet.config import load_config
from pcdet.experiment import Experiment


def example(page, language, target):
    target.write_text(re.search(rf"(?s)```{language}\n(.*?)```", (ROOT / "docs" / page).read_text("utf-8"))[1])
    return target


def test_links_lead_somewhere():
    for page in [ROOT / "README.md", *ROOT.glob("docs/*.md"), ROOT / "data" / "README.md"]:
        for file, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text("utf-8")):
            text = (page.parent / (file or page.name)).read_text("utf-8", errors="replace")  # or a picture
            headings = [
                re.sub(r"[^\w -]", "", title).lower().replace(" ", "-") for title in re.findall(r"(?m)^#+ (.*)", text)
            ]
            assert not anchor or anchor in headings, f"{page.name}: {file}#{anchor}"


def test_a_model_from_a_yaml_alone(tmp_path):
    path = example("adding-a-model.md", "yaml", tmp_path / "narrow.yaml")
    assert Experiment(load_config(path), path).build_model().backbone_3d.layout.channels == 64


def test_a_component_from_a_plugin(runner, tmp_path):
    plugin = example("adding-a-model.md", "python", tmp_path / "three_strides.py")
    result = runner.train(
        "--plugin", plugin, "--epochs", 1, "--set", "MODEL.BACKBONE_3D", "{NAME: ThreeStrides, WIDTH: 4}"
    )
    assert result.status == 0
    assert runner.weights("checkpoint_epoch_1")["backbone_3d.layers.6.weight"].shape == (4, 3, 3, 3, 4)


@pytest.mark.parametrize("page", ["python.md", "inference.md"])
def test_detecting_in_one_scan(scenes, clean_run, tmp_path, monkeypatch, page):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "cfgs" / "kitti_models").mkdir(parents=True)
    shutil.copy(clean_run.output / "tiny.yaml", "cfgs/kitti_models/second.yaml")
    shutil.copy(clean_run.output / "ckpt" / "checkpoint_epoch_3.pth", "best.pth")
    shutil.copy(scenes / "training" / "velodyne" / "000008.bin", "scan.bin")
    names = runpy.run_path(example(page, "python", tmp_path / "detect.py"))
    assert (names["found"]["pred_boxes"] if page == "python.md" else names["boxes"]).shape == (10, 7)


def test_a_loop_of_your_own(scenes, tmp_path):
    model = tiny_experiment(scenes).build_model()
    given = {"model": model, "optimizer": torch.optim.AdamW(model.parameters()), "batches": [tiny_batch(scenes)]}
    assert runpy.run_path(example("guard.md", "python", tmp_path / "loop.py"), given)["result"].frames == 4
