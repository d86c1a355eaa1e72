"""The manual is complete, and its examples run as they are printed."""

import inspect
import json
import math
import pickle
import re
import runpy
import shlex
import shutil

import numpy as np
import pytest
import torch

from harness import surface
from harness.recordings import SMALL_RANGES, write_download
from harness.runs import BEVFUSION, ROOT, TINY, pcdet, tiny_batch, tiny_experiment
from manual.__main__ import pages
from manual.config_keys import describe_field
from pcdet.config import load_config
from pcdet.datasets.custom.project import read_project
from pcdet.datasets.label_formats.base import LABEL_FORMATS
from pcdet.datasets.loading.frame_dataset import Request
from pcdet.experiment import Experiment
from pcdet.models.slots import REGISTRIES, SLOTS
from pcdet.ops import use_backend
from pcdet.training import GuardedStep

PAGES = [*ROOT.glob("*.md"), *ROOT.glob("docs/**/*.md"), ROOT / "data" / "README.md"]

pytestmark = pytest.mark.filterwarnings("error::pcdet.config.settings.UnknownKeyWarning")


def block(page, containing):
    """The page's one block of code that has this text."""
    blocks = re.findall(r"(?ms)^```\w*\n(.*?)^```", (ROOT / page).read_text("utf-8"))
    [text] = [text for text in blocks if containing in text]
    return text


def save(page, containing, target):
    target.write_text(block(page, containing))
    return target


def commands(page, containing):
    """The arguments of each `pcdet` command in a block."""
    lines = block(page, containing).replace("\\\n", " ").splitlines()
    return [shlex.split(line)[1:] for line in lines]


@pytest.fixture
def workspace(kitti, tmp_path, monkeypatch):
    """A working directory in which the demo's config is the tiny one, with a few scenes in `data/simulated`."""
    monkeypatch.chdir(tmp_path)
    (tmp_path / "cfgs" / "simulated").mkdir(parents=True)
    (tmp_path / "cfgs" / "simulated" / "second_small.yaml").write_text(f"_BASE_CONFIG_: {TINY}")
    (tmp_path / "data").mkdir()
    kitti.rename(tmp_path / "data" / "simulated")
    return tmp_path


def test_links_lead_somewhere():
    for page in PAGES:
        for file, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text("utf-8")):
            text = (page.parent / (file or page.name)).read_text("utf-8", errors="replace")  # or a picture
            titles = re.findall(r"(?m)^#+ (.*)", text)
            headings = [re.sub(r"[^\w -]", "", title).lower().replace(" ", "-") for title in titles]
            assert not anchor or anchor in headings, f"{page.name}: {file}#{anchor}"


def test_the_generated_reference_is_current():
    for path, text in pages().items():
        assert path.read_text("utf-8") == text, "run `make reference`"


def test_every_config_key_is_explained():
    unexplained = set()
    for settings in surface.config_blocks().values():
        for _, kind, name in surface.settings_fields(settings):
            if not describe_field(kind, name):
                unexplained.add(f"{kind.__qualname__}.{name}")
    assert not unexplained


def test_every_flag_is_explained():
    for command, parser in surface.command_parsers().items():
        assert not [action.dest for action in parser._actions if not action.help], command


@pytest.mark.parametrize("module", surface.PUBLIC_MODULES)
def test_every_public_name_is_listed_and_explains_its_arguments(module):
    manual = "".join(
        (ROOT / "docs" / page).read_text("utf-8") for page in ("python.md", "sparse.md", "from-openpcdet.md")
    )
    problems = []
    for name, thing in surface.public_names(module).items():
        if f"`{name}`" not in manual:
            problems.append(f"{name} is not in the manual")
        if inspect.isfunction(thing) or inspect.isclass(thing):
            docstring = inspect.getdoc(thing) or ""
            names = [parameter.partition("=")[0] for parameter in surface.parameters(thing)]
            arguments = [name for name in names if name != "*" and not name.startswith("_")]
            documented = "".join(inspect.getdoc(base) or "" for base in getattr(thing, "__mro__", [thing]))
            if not docstring or any(argument not in documented for argument in arguments):
                problems.append(f"{name} does not explain all of {arguments}")
    assert not problems


def test_the_label_format_of_the_manual(tmp_path, monkeypatch):
    monkeypatch.setattr(LABEL_FORMATS, "classes", dict(LABEL_FORMATS.classes))
    runpy.run_path(str(save("docs/label-formats.md", "class MyTool", tmp_path / "my_tool.py")))
    (tmp_path / "a.pcd").touch()
    box = {"class": "car", "centre": [1, 2, 3], "size": [4, 2, 1], "yaw": -90, "id": 7}
    (tmp_path / "a.boxes").write_text(json.dumps({"boxes": [box]}))
    [frame] = read_project(tmp_path).frames
    assert frame.labels.as_list() == [("car", [1, 2, 3, 4, 2, 1, -math.pi / 2], "7")]


@pytest.mark.parametrize(("name", "folder"), [("waymo", "waymo"), ("argoverse2", "argo2"), ("once", "once")])
def test_the_submission_commands_of_the_manual(tmp_path, monkeypatch, name, folder):
    monkeypatch.chdir(tmp_path)
    write_download(name, tmp_path / "data" / folder)
    (tmp_path / "example").mkdir()
    (tmp_path / "example" / "result.pkl").write_bytes(pickle.dumps([{"frame_id": "1616000020000"}]))
    [command] = commands(f"docs/{name}.md", "pcdet test")
    config_file = ROOT / command[command.index("--cfg") + 1]
    torch.save(
        {"model_state": Experiment(load_config(config_file), config_file).build_model().state_dict()}, "best.pth"
    )
    small = "DATA_CONFIG.POINT_CLOUD_RANGE", SMALL_RANGES[name], "DATA_CONFIG.DATA_PATH", tmp_path / "data" / folder
    result = pcdet(*command, *small, "--device", "cpu")
    assert result.status == 0, result.output
    [submitted] = [path.name for path in tmp_path.glob("output/**/final_result/data/*") if path.suffix != ".bin"]
    assert submitted in (ROOT / "docs" / f"{name}.md").read_text()


def test_the_head_of_contributing(workspace):
    save("CONTRIBUTING.md", "class CellHead", workspace / "cell_head.py")
    [command] = commands("CONTRIBUTING.md", "--plugin cell_head.py")
    result = pcdet(*command, "--no_supervisor", "--device", "cpu", "--epochs", 1)
    assert result.status == 0, result.output
    assert not (workspace / "output" / "cell_head" / "incidents.jsonl").exists()

    path = save("CONTRIBUTING.md", "LOSS_CONFIG: null", workspace / "cell_head.yaml")
    path.write_text(path.read_text().replace("cfgs/", f"{ROOT}/cfgs/"))  # the real base, and not the tiny one
    assert Experiment(load_config(path), path).build_model().dense_head.radius == 0.8

    experiment = tiny_experiment("data/simulated", MODEL__DENSE_HEAD="{NAME: CellHead}")
    model = experiment.build_model()
    batch = tiny_batch("data/simulated")
    batch["gt_boxes"] = batch["gt_boxes"][:, :0]
    assert GuardedStep(model, torch.optim.SGD(model.parameters(), lr=0))(batch).frames == 4

    head = model.dense_head
    box = torch.tensor([9.0, -3, -1, 4, 2, 1.5, 0.4]).expand(1, len(head.centres), 7)
    torch.testing.assert_close(head.decode((head.encode(box), None)).boxes, box)


def test_the_data_set_of_contributing_with_a_field_and_an_augmentation(workspace):
    parts = [
        block("CONTRIBUTING.md", "class NpzSource"),
        block("docs/adding-data.md", "class WithGround"),
        block("docs/adding-data.md", "class DropPoints"),
    ]
    (workspace / "npz_dataset.py").write_text("\n".join(parts))
    save("CONTRIBUTING.md", "DATASET: NpzDataset", workspace / "npz.yaml")
    runpy.run_path(save("CONTRIBUTING.md", "np.savez", workspace / "export.py"))
    check, train = commands("CONTRIBUTING.md", "--plugin npz_dataset.py")
    result = pcdet(*check, "--set", "DATA_CONFIG.POINT_CLOUD_RANGE", "[0, -24, -3, 48, 24, 1]")
    assert result.status == 0, result.output
    result = pcdet(*train, "--no_supervisor", "--device", "cpu", "--epochs", 1)
    assert result.status == 0, result.output
    assert json.loads((workspace / "output" / "npz" / "default" / "metrics.json").read_text())["frames/total"] == 4

    def batch_after_dropping(share):
        steps = f"[{{NAME: drop_points, SHARE: {share}}}]"
        overrides = {"DATA_CONFIG__DATASET": "WithGround", "DATA_CONFIG__DATA_AUGMENTOR__AUG_CONFIG_LIST": steps}
        experiment = tiny_experiment("data/npz", workspace / "npz.yaml", **overrides)
        return experiment.samples(True).load(Request(0, [0, 1])).batch

    halved = batch_after_dropping(0.5)
    assert len(halved["points"]) == pytest.approx(len(batch_after_dropping(0)["points"]) / 2, rel=0.05)
    assert torch.equal(halved["is_ground"], (halved["points"][:, 3] + 1.7).abs() < 0.2)


def test_the_operator_of_contributing(tmp_path, monkeypatch, caplog):
    monkeypatch.setattr("pcdet.ops.declaration._operators", {})
    with use_backend("cpu"):
        names = runpy.run_path(save("CONTRIBUTING.md", "def count_within", tmp_path / "count.py"))
    assert names["counts"].tolist() == [2, 2, 1]
    assert not caplog.messages  # the kernel passed its self-check


def test_a_model_from_a_yaml_alone(tmp_path):
    path = save("docs/adding-a-model.md", "_BASE_CONFIG_", tmp_path / "narrow.yaml")
    assert Experiment(load_config(path), path).build_model().backbone_3d.layout.channels == 64


def test_a_backbone_from_a_plugin(runner, tmp_path):
    plugin = save("docs/adding-a-model.md", "class ThreeStrides", tmp_path / "three_strides.py")
    backbone = "MODEL.BACKBONE_3D", "{NAME: ThreeStrides, WIDTH: 4}"
    assert runner.train("--plugin", plugin, "--epochs", 1, "--set", *backbone).status == 0
    assert runner.weights("checkpoint_epoch_1")["backbone_3d.layers.6.weight"].shape == (4, 3, 3, 3, 4)


def test_the_centre_heads_options_of_the_manual(tmp_path):
    path = save("docs/models.md", "IOU_REG_LOSS", tmp_path / "options.yaml")
    assert list(Experiment(load_config(path), path).build_model().dense_head.branches.extra) == ["iou"]


def test_the_zoo_lists_every_shipped_model():
    zoo = (ROOT / "docs" / "models.md").read_text("utf-8")
    assert not [path for path in ROOT.glob("cfgs/*_models/*.yaml") if f"`{path.stem}`" not in zoo]


def test_the_fork_of_the_manual(workspace):
    (workspace / "my_fork").mkdir()
    save("docs/porting-a-fork.md", "class ColumnNet", workspace / "my_fork" / "column_net.py")
    save("docs/porting-a-fork.md", "import ColumnNet", workspace / "my_fork" / "__init__.py")
    [command] = commands("docs/porting-a-fork.md", "--plugin my_fork")
    result = pcdet(*command, "--no_supervisor", "--device", "cpu", "--epochs", 1, "--output_dir", "run")
    assert result.status == 0, result.output
    assert not (workspace / "run" / "incidents.jsonl").exists()


def test_a_new_slot(tmp_path):
    runpy.run_path(save("docs/adding-a-model.md", "register_slot", tmp_path / "slot.py"))
    del REGISTRIES["ATTENTION"]
    assert SLOTS.pop("ATTENTION").attribute == "attention"


def test_a_branch_from_a_plugin(workspace):
    save("docs/adding-a-model.md", "class CentreError", workspace / "centre_error.py")
    [command] = commands("docs/adding-a-model.md", "--plugin centre_error.py")
    result = pcdet(*command, "--no_supervisor", "--device", "cpu", "--epochs", 1, "--output_dir", "run")
    assert result.status == 0, result.output
    weights = torch.load("run/ckpt/best.pth", weights_only=True)["model_state"]
    assert any(".error." in name for name in weights)


def test_a_metric(runner, tmp_path):
    plugin = save("docs/adding-data.md", "class CountingScorer", tmp_path / "counting.py")
    metric = "MODEL.POST_PROCESSING.EVAL_METRIC", "counting"
    result = runner.train("--plugin", plugin, "--epochs", 1, "--set", *metric, validate=True)
    assert result.status == 0, result.output
    assert "The count is right in 0% of the frames" in result.output


def test_a_config_from_another(tmp_path):
    config = load_config(save("docs/configs.md", "NUM_EPOCHS: 20", tmp_path / "mine.yaml"))
    assert (config.OPTIMIZATION.NUM_EPOCHS, config.MODEL.NAME) == (20, "SECONDNet")

    words = shlex.split(block("docs/configs.md", "--set OPTIMIZATION.LR").replace("\\\n", " "))[1:]
    changed = load_config(tmp_path / "mine.yaml", list(zip(words[::2], words[1::2], strict=True)))
    assert changed.MODEL.DENSE_HEAD.ANCHOR_GENERATOR_CONFIG[0].matched_threshold == 0.5


def test_sparse_layers(tmp_path):
    names = runpy.run_path(save("docs/sparse.md", "SubMConv3d", tmp_path / "layers.py"))
    assert names["dense"].shape == (1, 32, 4, 8, 8)


@pytest.mark.parametrize(("page", "containing"), [("python.md", "Detector("), ("inference.md", "import Predictor")])
def test_detecting_in_one_scan(scenes, clean_run, tmp_path, monkeypatch, page, containing):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "cfgs" / "kitti_models").mkdir(parents=True)
    shutil.copy(clean_run.output / "tiny.yaml", "cfgs/kitti_models/second.yaml")
    shutil.copy(clean_run.output / "ckpt" / "checkpoint_epoch_3.pth", "best.pth")
    shutil.copy(scenes / "training" / "velodyne" / "000008.bin", "scan.bin")
    names = runpy.run_path(save(f"docs/{page}", containing, tmp_path / "detect.py"))
    boxes = names["found"]["pred_boxes"] if page == "python.md" else names["boxes"]
    assert boxes.shape == (10, 7)


def test_the_starter_and_a_config_that_starts_from_it(scenes, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    shutil.copy(scenes / "training" / "velodyne" / "000008.bin", "scan.bin")
    assert "car" in runpy.run_path(save("docs/starter.md", "import Predictor", tmp_path / "detect.py"))["names"]
    lines = load_config(save("docs/starter.md", "PRETRAINED", tmp_path / "lines.yaml"))
    assert lines.MODEL == load_config(ROOT / "cfgs/kitti_models/quick_car.yaml").MODEL


def test_tracking(scenes, clean_run, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    content = torch.load(clean_run.output / "ckpt" / "best.pth")
    torch.save(content | {"thresholds": {"Car": 0.0}}, "best.pth")
    shutil.copy(scenes / "training" / "velodyne" / "000008.bin", "scan.bin")
    names = runpy.run_path(save("docs/tracking.md", "tracker.update", tmp_path / "follow.py"))
    assert names["tracks"].track_ids.tolist() == list(range(1, 11))


@pytest.mark.filterwarnings("ignore::pcdet.inference.UnfamiliarScanWarning")
def test_predicting_with_a_camera(coloured_cars, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    keys = {"MODEL__POST_PROCESSING__SCORE_THRESH": 0, "MODEL__POST_PROCESSING__NMS_CONFIG__NMS_PRE_MAXSIZE": 20}
    experiment = tiny_experiment(coloured_cars, BEVFUSION, **keys)
    torch.save({"model_state": experiment.build_model().state_dict(), "config": experiment.config}, "best.pth")
    calibration = json.loads((coloured_cars / "calib/camera/left.json").read_text())
    given = {
        "intrinsics": np.reshape(calibration["intrinsic"], (3, 3)),
        "camera_from_lidar": np.reshape(calibration["extrinsic"], (4, 4)),
        "image": str(coloured_cars / "camera/left/000000.png"),
        "points": experiment.source(training=True).points(0),
    }
    result = runpy.run_path(save("docs/cameras.md", "from_calibration", tmp_path / "predict.py"), given)
    assert result["boxes"].shape[1] == 7
    assert len(result["boxes"]) > 0


def test_a_loop_of_your_own(scenes, tmp_path):
    model = tiny_experiment(scenes).build_model()
    given = {"model": model, "optimizer": torch.optim.AdamW(model.parameters()), "batches": [tiny_batch(scenes)]}
    script = save("docs/guard.md", "GuardedStep(", tmp_path / "loop.py")
    assert runpy.run_path(script, given)["result"].frames == 4
