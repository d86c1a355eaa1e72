import contextlib
import warnings

import pytest
from hypothesis import given
from hypothesis import strategies as st

from harness.runs import tiny_experiment
from pcdet.config import load_config
from pcdet.config.settings import UnknownKeyWarning
from pcdet.config.yaml_format import format_yaml, parse_yaml
from pcdet.errors import ConfigError
from pcdet.experiment import Experiment


def write(path, text):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(text if isinstance(text, bytes) else text.encode())
    return path


def test_nested_bases_merge_from_any_folder(tmp_path, monkeypatch):
    write(tmp_path / "cfgs/data/root.yaml", "A: 1\nB: {X: 1, Y: 2}\nL: [1, 2]")
    write(tmp_path / "cfgs/data/middle.yaml", "_BASE_CONFIG_: root.yaml\nB: {Y: 3}")
    top = write(tmp_path / "cfgs/models/top.yaml", "DATA:\n  _BASE_CONFIG_: cfgs/data/middle.yaml\n  L: [9]")
    monkeypatch.chdir(tmp_path.parent)
    assert load_config(top) == {"DATA": {"A": 1, "B": {"X": 1, "Y": 3}, "L": [9]}}
    assert load_config("cfgs/kitti_models/second.yaml").DATA_CONFIG.DATASET == "KittiDataset"


@pytest.mark.parametrize(
    ("key", "text", "expected"),
    [
        ("LR", "1e-3", {"LR": 0.001}),
        ("NAME", "007", {"NAME": "007"}),
        ("NAMES", "Car,Van", {"NAMES": ["Car", "Van"]}),
        ("NAMES", "[0.9, 0.8]", {"NAMES": [0.9, 0.8]}),
        ("SPLIT", "test:test", {"SPLIT": {"train": "train", "test": "test"}}),
        ("STEPS.0.SIZE[1]", "5", {"STEPS": [{"NAME": "voxels", "SIZE": [1, 5]}]}),
        ("STEPS.voxels.SIZE", "3,4", {"STEPS": [{"NAME": "voxels", "SIZE": [3, 4]}]}),
        ("SPLIT", "null", {"SPLIT": None}),
        ("NEW.FLAG", "false", {"NEW": {"FLAG": False}}),
    ],
)
def test_overrides(tmp_path, key, text, expected):
    content = "LR: 1\nNAME: a\nNAMES: [a]\nSPLIT: {train: train, test: val}\nSTEPS: [{NAME: voxels, SIZE: [1, 2]}]"
    path = write(tmp_path / "a.yaml", content)
    assert load_config(path, [(key, text)]) == load_config(path) | expected


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "cp1252"])
def test_other_spellings_read_like_the_clean_file(tmp_path, encoding):
    path = write(tmp_path / "a.yaml", "A: Fußgänger\t\r\nB:\xa0[no, 1e-3, 1:15]\r\n".encode(encoding))
    assert load_config(path) == {"A": "Fußgänger", "B": ["no", 0.001, "1:15"]}


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("A: 1\nB: [1, 2\n", r"a\.yaml:3: not valid YAML"),
        ("A: 1\nA: 2", r"a\.yaml:2: A is already set on line 1"),
        ("A: !!python/object/apply:os.getpid []", "not valid YAML"),
        ("A: &a [*a]", "alias"),
        ("_BASE_CONFIG_: b.yaml", "goes in a circle"),
        ("_BASE_CONFIG_: absent.yaml", "was not found. Tried"),
        ("", "holds no"),
        pytest.param("#" * (2 << 20), "the limit", id="too large"),
    ],
)
def test_bad_files_are_refused(tmp_path, text, message):
    write(tmp_path / "b.yaml", "_BASE_CONFIG_: a.yaml")
    with pytest.raises(ConfigError, match=message):
        load_config(write(tmp_path / "a.yaml", text))


scalars = st.none() | st.booleans() | st.integers(-(10**9), 10**9) | st.floats(allow_nan=False) | st.text()
tricky = st.sampled_from(["1e-3", "007", "no", "null", "1:15", "<<", ""])


@given(st.dictionaries(st.text() | tricky, st.recursive(scalars | tricky, st.lists, max_leaves=5)))
def test_a_saved_config_reads_back(config):
    assert parse_yaml(format_yaml(config)) == config


def test_an_unknown_key_warns_with_the_nearest_one():
    with pytest.warns(UnknownKeyWarning, match=r"(?s)DATA_CONFIG\.FOV_POINT_ONLY .*did you mean FOV_POINTS_ONLY"):
        tiny_experiment("", DATA_CONFIG__FOV_POINT_ONLY=False)


def test_openpcdets_files_load_and_build_or_say_what_is_missing(shared):
    built = []
    for path in sorted((shared / "data" / "openpcdet_cfgs").glob("cfgs/*_models/*.yaml")):
        config = load_config(path)
        assert "DATASET" in config.DATA_CONFIG
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", UnknownKeyWarning)
            try:
                Experiment(config, path).build_model()
            except ConfigError:
                continue
        built.append(f"{path.parent.name}/{path.name}")
    assert "kitti_models/second.yaml" in built


@pytest.mark.parametrize("tag", ["bool", "int", "float", "timestamp", "binary", "set", "omap", "pairs", "map", "seq"])
@pytest.mark.parametrize("value", ["é", "''"])
def test_a_value_that_does_not_fit_its_tag_gets_a_message(tag, value):
    with contextlib.suppress(ConfigError):
        assert parse_yaml(f"KEY: !!{tag} {value}") == {"KEY": b""}
