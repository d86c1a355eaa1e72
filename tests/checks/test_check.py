import pytest

from harness.init_and_check import init, problems
from harness.mistakes import MISTAKES, plant


@pytest.fixture(scope="module")
def anchor_config(own_data, tmp_path_factory):
    return init(own_data, tmp_path_factory.mktemp("config"), "--head", "anchor")


@pytest.mark.parametrize("kind", MISTAKES)
def test_each_mistake_is_named(own_data, anchor_config, tmp_path, kind):
    assert kind in problems(tmp_path, *plant(kind, own_data, anchor_config, tmp_path / "planted"))


def test_training_begins_with_the_quick_check(runner):
    key = "MODEL.DENSE_HEAD.ANCHOR_GENERATOR_CONFIG.0.anchor_bottom_heights"
    result = runner.train("--epochs", 1, "--set", key, "[0.5]")
    assert result.status == 0
    assert "do not match in height" in result.output
    assert "anchor_bottom_heights: [-1.7" in result.output
