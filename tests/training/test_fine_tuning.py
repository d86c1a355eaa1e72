ANCHOR = "anchor_sizes: [[4, 2, 2]], anchor_bottom_heights: [-1.7], matched_threshold: 0.5, unmatched_threshold: 0.3"


def test_fine_tuning_from_other_classes_leaves_only_the_last_layers(runner, clean_run):
    anchors = f"[{{class_name: Van, {ANCHOR}}}, {{class_name: Car, {ANCHOR}}}]"
    overrides = "CLASS_NAMES", "Van,Car", "MODEL.DENSE_HEAD.ANCHOR_GENERATOR_CONFIG", anchors
    weights = clean_run.output / "ckpt" / "best.pth"
    result = runner.train("--epochs", 1, "--pretrained_model", weights, "--set", *overrides)
    assert result.status == 0
    assert "6 of another shape: dense_head.conv_cls" in result.output
    assert "missing" not in result.output
