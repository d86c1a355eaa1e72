from harness.runs import ROOT
from pcdet.config import load_config
from pcdet.training.first_weights import pretrained_file

ANCHOR = "anchor_sizes: [[4, 2, 2]], anchor_bottom_heights: [-1.7], matched_threshold: 0.5, unmatched_threshold: 0.3"


def test_fine_tuning_from_other_classes_leaves_only_the_last_layers(runner, clean_run):
    anchors = f"[{{class_name: Van, {ANCHOR}}}, {{class_name: Car, {ANCHOR}}}]"
    overrides = "CLASS_NAMES", "Van,Car", "MODEL.DENSE_HEAD.ANCHOR_GENERATOR_CONFIG", anchors
    weights = clean_run.output / "ckpt" / "best.pth"
    result = runner.train("--epochs", 1, "--pretrained_model", weights, "--set", *overrides)
    assert result.status == 0
    assert "6 of another shape: dense_head.conv_cls" in result.output
    assert "missing" not in result.output


def test_a_config_names_its_first_weights_and_the_flag_comes_before_it(runner, clean_run):
    weights = clean_run.output / "ckpt" / "best.pth"
    flags = "--epochs", 1, "--no_validation", "--set", "MODEL.PRETRAINED"
    missing = runner.train(*flags, "absent.pth")
    assert (missing.status, "MODEL.PRETRAINED is missing" in missing.output) == (1, True)
    assert f"tensors from {weights}" in runner.train(*flags, weights).output
    runner.output = runner.output.with_name("other")
    assert f"tensors from {weights}" in runner.train("--pretrained_model", weights, *flags, "starter").output


def test_set_can_take_the_first_weights_back():
    config = load_config(ROOT / "cfgs/kitti_models/quick_car.yaml", [("MODEL.PRETRAINED", "null")])
    assert pretrained_file(config.MODEL.PRETRAINED) is None
