"""The weights that a new run starts from: a pretrained detector's, and an image backbone's own."""

from collections.abc import Collection
from pathlib import Path

from torch import nn

from pcdet.console import log
from pcdet.errors import CheckpointError
from pcdet.models.image_backbones.base import ImageBackbone
from pcdet.models.starter import STARTER_FILE, STARTER_NAME
from pcdet.models.weights import read_overlay


def load_first_weights(model: nn.Module, pretrained: Path | None) -> None:
    """Load what the run names, say what was loaded, and warn of a frozen component that got nothing.

    An image backbone's INIT_CFG is not read if `pretrained` has all of that backbone.
    """
    overlay = {}
    if pretrained is not None:
        overlay = dict(read_overlay(model, pretrained))

    for name, component in model.named_children():
        lacking = _lacking(component, name, overlay)
        if lacking and isinstance(component, ImageBackbone) and component.settings.init_cfg is not None:
            log.info(component.load_pretrained())
        elif not all(parameter.requires_grad for parameter in lacking) and _is_frozen_by_config(component):
            log.warning(
                f"{name} is frozen, but no weights were loaded for it, so it stays random.\n"
                "  fix: start from a checkpoint that has it with --pretrained_model, or let it learn"
            )
    if overlay:
        model.load_state_dict(model.state_dict() | overlay)


def pretrained_file(name: str | None) -> Path | None:
    """The checkpoint that a value of MODEL.PRETRAINED stands for."""
    if name is None or name == "null":  # `--set` gives text where the config has text
        return None
    if name == STARTER_NAME:
        return STARTER_FILE
    path = Path(name).expanduser().absolute()
    if not path.is_file():
        fix = f"give a checkpoint's path, `{STARTER_NAME}`, or null for random weights"
        raise CheckpointError("the file in MODEL.PRETRAINED is missing", path=path, fix=fix)
    return path


def _lacking(component: nn.Module, name: str, loaded: Collection[str]) -> list[nn.Parameter]:
    return [parameter for key, parameter in component.named_parameters(name) if key not in loaded]


def _is_frozen_by_config(component: nn.Module) -> bool:
    """A user's own component may hold a constant as a parameter."""
    return isinstance(component, ImageBackbone) or getattr(component, "is_frozen", False)
