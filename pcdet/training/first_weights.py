"""The weights that a new run starts from: those of `--pretrained_model`, and an image backbone's own."""

from collections.abc import Collection
from pathlib import Path

from torch import nn

from pcdet.console import log
from pcdet.models.image_backbones.base import ImageBackbone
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


def _lacking(component: nn.Module, name: str, loaded: Collection[str]) -> list[nn.Parameter]:
    return [parameter for key, parameter in component.named_parameters(name) if key not in loaded]


def _is_frozen_by_config(component: nn.Module) -> bool:
    """A user's own component may hold a constant as a parameter."""
    return isinstance(component, ImageBackbone) or getattr(component, "is_frozen", False)
