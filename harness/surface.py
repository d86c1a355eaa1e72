"""Lists pcdet's public surface: Python names with their parameters, command-line flags, and config keys.

A test holds it against what each release had, and the manual's reference is generated from it.
"""

import argparse
import ast
import enum
import importlib
import inspect
import typing
from unittest import mock

from pcdet.cli import main
from pcdet.config import Settings
from pcdet.datasets.source import SOURCES
from pcdet.datasets.transforms.steps import AUGMENTATIONS, PROCESSORS
from pcdet.evaluation import LidarMetric
from pcdet.evaluation.benchmarks import BENCHMARKS
from pcdet.experiment import ExperimentSettings
from pcdet.models.model_settings import ModelSettings
from pcdet.models.slots import REGISTRIES
from pcdet.training.settings import OptimizationSettings

PUBLIC_MODULES = (
    "pcdet.inference",
    "pcdet.config",
    "pcdet.datasets",
    "pcdet.structures",
    "pcdet.models",
    "pcdet.models.dense_heads",
    "pcdet.sparse",
    "pcdet.ops",
    "pcdet.training",
    "pcdet.evaluation",
    "pcdet.errors",
    "pcdet.cli",
    "pcdet.utils.box_utils",
    "pcdet.utils.calibration_kitti",
    "pcdet.utils.common_utils",
    "pcdet.utils.object3d_kitti",
    "pcdet.utils.spconv_utils",
    "pcdet.ops.iou3d_nms.iou3d_nms_utils",
    "pcdet.ops.roiaware_pool3d.roiaware_pool3d_utils",
)


def resolve(name):
    """The object of a name like `pcdet.inference:Predictor.detect`."""
    module, _, attributes = name.partition(":")
    found = importlib.import_module(module)
    for attribute in attributes.split("."):
        found = getattr(found, attribute)
    return found


def parameters(thing):
    """How a function or class is called, such as `["path", "device=None", "*", "config=None"]`."""
    if not callable(thing) or isinstance(thing, enum.EnumMeta) or _is_settings(thing):
        return []
    try:
        signature = inspect.signature(thing)
    except ValueError:  # a built-in constructor
        return []
    listed = []
    for parameter in signature.parameters.values():
        if parameter.kind is parameter.KEYWORD_ONLY and "*" not in listed:
            listed.append("*")
        if parameter.kind in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD):
            continue
        if parameter.default is parameter.empty:
            listed.append(parameter.name)
        else:
            listed.append(f"{parameter.name}={_spell_default(parameter.default)}")
    return listed


def _spell_default(value):
    if isinstance(value, bool | int | float | str | tuple | None):
        return repr(value)
    return "..."


def command_parsers():
    """The parser of each command, by the command's name."""
    with mock.patch.object(argparse.ArgumentParser, "parse_args", autospec=True, side_effect=SystemExit) as parse:
        try:
            main([])
        except SystemExit:
            parser = parse.call_args.args[0]
    [commands] = [action for action in parser._actions if isinstance(action, argparse._SubParsersAction)]
    return commands.choices


def flags():
    """For each name like `train --epochs`, the values that the flag takes, if it has a list of them."""
    found = {}
    for command, parser in command_parsers().items():
        for action in parser._actions:
            for spelling in action.option_strings:
                found[f"{command} {spelling}"] = sorted(map(str, action.choices or ()))
    return found


def _is_settings(kind):
    return inspect.isclass(kind) and not typing.get_args(kind) and issubclass(kind, Settings)


def nested_settings(annotation):
    """The settings classes in a field's type, such as `Anchor` in `tuple[Anchor, ...] | None`."""
    if _is_settings(annotation):
        return [annotation]
    return [kind for argument in typing.get_args(annotation) for kind in nested_settings(argument)]


def settings_fields(kind, prefix=""):
    """Yields each key of a settings class at any depth: its dotted path, its class, and its field's name."""
    for name, field in kind.model_fields.items():
        path = prefix + (field.alias or name)
        yield path, kind, name
        for nested in nested_settings(field.annotation):
            yield from settings_fields(nested, f"{path}.")


def _is_chosen_by_name(kind):
    """Such a block stands in for another only where a config names it."""
    name = kind.model_fields.get("name")
    return name is not None and name.is_required() and typing.get_origin(name.annotation) is typing.Literal


def config_keys(blocks, plain_keys=()):
    """The default of each key of these `{title: settings class}`.

    A block of further keys has `...`, unless it is among `plain_keys`.
    """
    defaults = {}
    for title, settings in blocks.items():
        for path, kind, name in settings_fields(settings, f"{title}: "):
            field = kind.model_fields[name]
            if field.is_required() and _is_chosen_by_name(kind):
                defaults[path] = "required under its NAME"
            elif field.is_required():
                defaults[path] = "required"
            elif nested_settings(field.annotation) and path not in plain_keys:
                defaults[path] = "..."
            else:
                defaults[path] = repr(field.get_default(call_default_factory=True))
    return defaults


def registries():
    """The classes that a config can name, for each place in it."""
    named = {
        "DATA_CONFIG.DATASET": SOURCES,
        "DATA_CONFIG.DATA_AUGMENTOR.AUG_CONFIG_LIST": AUGMENTATIONS,
        "DATA_CONFIG.DATA_PROCESSOR": PROCESSORS,
    }
    named |= {f"MODEL.{slot}": registry for slot, registry in REGISTRIES.items()}
    return {
        place: {name: kind for name, kind in registry.classes.items() if kind.__module__.startswith("pcdet.")}
        for place, registry in named.items()
    }


def fixed_blocks():
    """The settings class of each block that has no NAME."""
    return {
        "top level": ExperimentSettings,
        "MODEL": ModelSettings,
        "OPTIMIZATION": OptimizationSettings,
        "EVALUATION": LidarMetric,
        "EVALUATION for Waymo": BENCHMARKS.classes["waymo"].Settings,
        "EVALUATION for Argoverse 2": BENCHMARKS.classes["argoverse2"].Settings,
        "EVALUATION for ONCE": BENCHMARKS.classes["once"].Settings,
    }


def config_blocks():
    """The settings class of every block, by its title or its NAME."""
    blocks = fixed_blocks()
    for classes in registries().values():
        blocks |= {name: getattr(kind, "Settings", Settings) for name, kind in classes.items()}
    return blocks


def public_names(module):
    """A public module's objects, by name. Where `__all__` is OpenPCDet's registry, those imported as `name as name`."""
    imported = importlib.import_module(module)
    names = imported.__all__
    if isinstance(names, dict):
        nodes = ast.walk(ast.parse(inspect.getsource(imported)))
        names = [node.name for node in nodes if isinstance(node, ast.alias) and node.name == node.asname]
    return {name: getattr(imported, name) for name in sorted(names)}
