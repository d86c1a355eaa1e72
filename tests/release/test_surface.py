"""A program that was written against a release keeps working. Each release's surface is in the folder of its commit."""

import json
from pathlib import Path

import pytest

from harness import surface


@pytest.fixture(params=sorted(Path(__file__).parent.glob("*/surface.json")), ids=lambda path: path.parent.name)
def released(request):
    return json.loads(request.param.read_text())


def split_parameters(parameters):
    """Those that can be given by position, and those that need their name."""
    if "*" not in parameters:
        return parameters, []
    star = parameters.index("*")
    return parameters[:star], parameters[star + 1 :]


def stands_in_for(new, old):
    """A parameter may gain a default, but not lose or change one."""
    return new == old or new.startswith(f"{old}=")


def accepts_the_same_calls(new, old):
    new_positional, new_named = split_parameters(new)
    old_positional, old_named = split_parameters(old)
    if len(new_positional) < len(old_positional) or not all(map(stands_in_for, new_positional, old_positional)):
        return False
    others = new_positional[len(old_positional) :] + new_named
    keeps_the_named = all(any(stands_in_for(other, name) for other in others) for name in old_named)
    added_are_optional = all("=" in other or other in old_named for other in others)
    return keeps_the_named and added_are_optional


@pytest.mark.parametrize(
    ("new", "fits"),
    [
        (["a", "b=1", "*", "c"], True),
        (["a=0", "b=1", "d=2", "*", "c=3", "e=4"], True),
        (["a", "b=2", "*", "c"], False),
        (["x", "b=1", "*", "c"], False),
        (["a", "*", "b=1", "c"], False),
        (["a", "b=1"], False),
        (["a", "b=1", "*", "c", "d"], False),
    ],
)
def test_which_changes_of_a_signature_count_as_breaks(new, fits):
    assert accepts_the_same_calls(new, ["a", "b=1", "*", "c"]) == fits


def test_names_and_parameters(released):
    current = {name: surface.parameters(surface.resolve(name)) for name in released["names"]}
    broken = {name: new for name, new in current.items() if not accepts_the_same_calls(new, released["names"][name])}
    assert broken == {}


def test_members_of_enums(released):
    for name, members in released["enums"].items():
        assert {member: surface.resolve(name)[member].value for member in members} == members


def test_openpcdets_registries(released):
    for name, entries in released["registries"].items():
        registry = surface.resolve(name)
        assert isinstance(registry, dict)
        assert registry.keys() >= set(entries)


def test_flags_and_their_choices(released):
    current = surface.flags()
    assert released["flags"].keys() - current.keys() == set()
    for flag, choices in released["flags"].items():
        takes_anything = current[flag] == []
        assert takes_anything or (choices and set(choices) <= set(current[flag])), flag


def test_config_keys_and_their_defaults(released):
    blocks = surface.config_blocks()
    plain_keys = {key for key, default in released["config_keys"].items() if default != "..."}  # some are blocks now
    current = surface.config_keys(blocks, plain_keys)
    assert released["config_keys"].keys() - current.keys() == set()
    defaults = {key: default for key, default in released["config_keys"].items() if default != "required"}
    assert {key: current[key] for key in defaults} == defaults
    for title, inert_keys in released["config_blocks"].items():
        assert all(key in blocks[title].inert_keys for key in inert_keys)


def test_no_released_block_has_a_new_required_key(released):
    current = surface.config_keys(surface.config_blocks())
    for key in current.keys() - released["config_keys"].keys():
        parent = key.rpartition(".")[0] or key.partition(":")[0]
        if parent in released["config_keys"] or parent in released["config_blocks"]:
            assert current[key] != "required", key


def test_the_surface_that_was_recorded_outside_the_project(shared):
    flags = surface.flags()
    for path in shared.glob("released/*/surface.json"):
        for name, parameters in json.loads(path.read_text()).items():
            if name.startswith("pcdet "):
                assert name.removeprefix("pcdet ") in flags
            elif current := surface.parameters(surface.resolve(name)):
                names = {parameter.partition("=")[0] for parameter in current}
                assert {parameter.lstrip("*") for parameter in parameters} <= names, name
