import gc
import shutil
import subprocess
import sys

import pytest

from harness.runs import ROOT, SUPPORT, TINY, pcdet
from pcdet.cli.commands import parse


def assert_refused(result, *texts):
    assert result.status == 1
    error = result.output[result.output.index("error: ") :]
    assert all(text in error for text in (*texts, "\n  fix: ")), error
    assert len(error.splitlines()) <= 12


def test_help_imports_nothing_heavy():
    program = "import sys; from pcdet.cli.commands import parse; parse(['train', '--cfg', 'a']); print(*sys.modules)"
    modules = subprocess.check_output([sys.executable, "-c", program], text=True, cwd=ROOT).split()
    assert not {"torch", "numpy", "numba", "pydantic"} & set(modules)


def test_openpcdets_spellings():
    args = parse("train --cfg_file a.yaml --epoch 3 --local-rank=1 --fix_random_seed --set A -1e-3 B -4,4".split())  # noqa: SIM905
    assert (args.cfg.name, args.epochs, args.local_rank, args.set) == ("a.yaml", 3, 1, ["A", "-1e-3", "B", "-4,4"])


def test_the_default_output_folder(scenes, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "cfgs" / "group").mkdir(parents=True)
    (tmp_path / "cfgs" / "group" / "mine.yaml").write_text(
        f"_BASE_CONFIG_: {TINY}\nDATA_CONFIG: {{DATA_PATH: {scenes}}}"
    )
    flags = "--epochs", 1, "--no_supervisor", "--no_validation", "--extra_tag", "tag", "--device", "cpu"
    assert pcdet("train", "--cfg", "./cfgs/group/mine.yaml", *flags).status == 0
    assert (tmp_path / "output" / "group" / "mine" / "tag" / "ckpt" / "checkpoint_epoch_1.pth").exists()


def test_a_plugins_augmentation_reaches_the_workers(runner, clean_run, tmp_path):
    flags = (
        "--plugin",
        SUPPORT / "components.py",
        "--set",
        "DATA_CONFIG.DATA_AUGMENTOR.AUG_CONFIG_LIST.1",
        "{NAME: halve_intensity}",
    )
    assert runner.train(*flags, "--workers", 1).status == 0
    assert not runner.weights()["dense_head.conv_box.weight"].equal(clean_run.weights()["dense_head.conv_box.weight"])


@pytest.mark.parametrize(
    ("arguments", "texts"),
    [
        (["--set", "DATA_CONFIG.DATA_PATH", "nowhere"], ["tiny.yaml", "nowhere", "was not found"]),
        (["--set", "MODEL.VFE.NAME", "Absent"], ["tiny.yaml", "MODEL.VFE.NAME", "--plugin"]),
        (["--set", "OPTIMIZATION.LRR", "1"], ["OPTIMIZATION.LRR is not a known key", "did you mean LR?"]),
        (["--set", "MODEL.VFE", "{NAME: MeanVFE, MAX_OF_LASTT: true}"], ["MODEL.VFE.MAX_OF_LASTT is not a known"]),
        (["--set", "OPTIMIZATION", "LR:0.1,LRR:1"], ["OPTIMIZATION.LRR is not a known key"]),
        (["--set", "OPTIMIZATION.LR", "fast"], ["OPTIMIZATION.LR", "valid number"]),
        (["--set", "OPTIMIZATION.LR"], ["takes pairs"]),
        (
            ["--set", "DATA_CONFIG.POINT_CLOUD_RANGE", "0,-16,20,32,16,24"],
            ["have no voxels", "z 20 to 24", "the points:"],
        ),
        (["--cfg", "cfgs/kitti_models/secnod.yaml"], ["did you mean cfgs/kitti_models/second.yaml?"]),
        (["--ckpt", TINY], ["tiny.yaml", "not a checkpoint"]),
        (["--pretrained_model", "absent.pth"], ["absent.pth", "no such checkpoint"]),
        (["--plugin", "absent.py"], ["absent.py"]),
        (["--device", "cuda:99"], ["cuda:99 cannot be used"]),
    ],
)
def test_mistakes_on_the_command_line(runner, arguments, texts):
    assert_refused(runner.train(*arguments), *texts)


def test_a_files_unknown_key_is_a_warning_that_the_log_keeps(runner, tmp_path):
    config = tmp_path / "mine.yaml"
    config.write_text(f"_BASE_CONFIG_: {TINY}\nOPTIMIZATION: {{COLOUR: red}}")
    result = runner.train("--cfg", config, "--epochs", 1, "--set", "OPTIMIZATION", "LR:0.001")
    assert result.status == 0, result.output
    [log] = runner.output.glob("train_*.log")
    for text in (result.output, log.read_text()):
        assert text.count("OPTIMIZATION.COLOUR is not a known key") == 1
        assert "set it to null" in text


@pytest.mark.parametrize(
    ("file", "content", "texts"),
    [
        ("velodyne", None, ["velodyne: the folder is missing"]),
        ("label_2/000001.txt", "Car 1 2 3", ["000001.txt:1", "4 fields"]),
        ("calib/000001.txt", None, ["000001.txt: cannot read"]),
        ("image_2/000001.png", "text", ["000001.png: the image is damaged"]),
        ("planes/000001.txt", "1 2 3", ["000001.txt", "road plane"]),
        ("velodyne/000009.bin", "cut off", ["000009.bin: the scan is cut off"]),
    ],
)
def test_mistakes_in_the_data(kitti, file, content, texts):
    path = kitti / "training" / file
    if content:
        path.write_text(content)
    else:
        shutil.move(path, kitti / "elsewhere")
    assert_refused(pcdet("prepare", "--cfg", TINY, "--set", "DATA_CONFIG.DATA_PATH", kitti), *texts)


def test_labels_of_other_classes_stop_the_run(runner, kitti):
    runner.data = kitti
    for path in (kitti / "training" / "label_2").iterdir():
        path.write_text(path.read_text().replace("Car", "Vehicle"))
    assert_refused(runner.train(), "CLASS_NAMES ['Car']", "Vehicle (")


def test_a_checkpoint_of_another_model_is_refused(runner, clean_run):
    arguments = runner.arguments("--set", "MODEL.BACKBONE_2D.LAYER_NUMS", "1,0")
    result = pcdet("test", "--ckpt", clean_run.output / "ckpt" / "checkpoint_epoch_3.pth", *arguments)
    assert_refused(result, "checkpoint_epoch_3.pth", "missing from the file")


def test_evaluate_says_which_frames_have_no_predictions(scenes, tmp_path):
    (tmp_path / "000008.txt").write_text("")
    folders = "--labels", scenes / "training" / "label_2", "--predictions", tmp_path
    assert "11 labelled frames have no prediction file" in pcdet("evaluate", *folders).output
    assert "3 frames have no file" in pcdet("evaluate", *folders, "--split", scenes / "ImageSets" / "val.txt").output
    shutil.copy(scenes / "training" / "label_2" / "000008.txt", tmp_path)
    assert_refused(pcdet("evaluate", *folders), "000008.txt:1", "a result has 16")


def test_a_few_missing_prediction_files_count_as_no_detections(scenes, tmp_path):
    for frame in range(11):
        (tmp_path / f"{frame:06}.txt").write_text("")
    output = pcdet("evaluate", "--labels", scenes / "training" / "label_2", "--predictions", tmp_path).output
    assert ("count as no detections: 000011" in output, "12 frames:" in output) == (True, True)


def test_a_command_leaves_its_callers_garbage_collector_as_it_was(tmp_path):
    before = gc.get_threshold()
    assert pcdet("replay", tmp_path).status == 1
    assert gc.get_threshold() == before
