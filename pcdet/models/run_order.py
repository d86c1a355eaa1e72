"""Works out the order in which a detector's components run, from the batch keys that each needs and gives.

A component reads a key as the last earlier slot gave it, which is also the shape that it was built for. Only if neither
an earlier slot nor the data gives the key does it wait for a later slot. Otherwise the order is that of the slots. So
PV-RCNN++, whose keypoints need `rois`, is built and stored like PV-RCNN, but runs its dense head before its keypoints.
"""

import dataclasses
import enum
import graphlib
import itertools
from collections.abc import Collection, Sequence
from dataclasses import dataclass

from torch import nn

from pcdet.errors import ConfigError, first_few
from pcdet.models.component import Component, DenseHead, PointHead
from pcdet.models.layout import Layout
from pcdet.models.slots import CAMERA_SLOTS, REGISTRIES, Slot

_FRAME_KEYS = ("batch_size", "frame_id", "points", "gt_boxes", "image_from_lidar", "loss_normalisers")
_VOXEL_KEYS = ("voxels", "voxel_coords", "voxel_num_points")
_CAMERA_KEYS = ("camera_images", "camera_projections")
_LIFTED_KEYS = ("lifted_points", "lifted_pixels", "camera_calibrations")
_PROPOSAL_KEYS = ("rois", "roi_labels")


class Role(enum.Enum):
    """How the detector calls a component."""

    FEATURES = enum.auto()
    DENSE_HEAD = enum.auto()
    POINT_HEAD = enum.auto()
    # A second stage runs in two parts, so that other components can come between: it picks its RoIs, and refines them.
    PROPOSALS = enum.auto()
    ROI_HEAD = enum.auto()


@dataclass(frozen=True)
class Call:
    """One call of a component in the detector's forward pass.

    Attributes:
        slot: The slot that holds the component.
        label: What error messages call it.
        role: How it is called.
        needs: The batch keys that it reads.
        gives: The batch keys that it adds.
        declares_needs: False if `needs` is only a default, or is inherited from a class with another `forward`. Such
            needs are waited for, but it is no error if nothing gives them.
        declares_gives: Likewise for `gives`. If false, the component may add any other key too.
        unconfirmed: Declared needs that only a component without `declares_gives` can meet. They are checked on each
            batch, since they cannot be checked when the model is built.
    """

    slot: Slot
    label: str
    role: Role
    needs: tuple[str, ...]
    gives: tuple[str, ...]
    declares_needs: bool = True
    declares_gives: bool = True
    unconfirmed: tuple[str, ...] = ()


def calls_of(slot: Slot, component: nn.Module) -> list[Call]:
    """Describe how a component is called: once, or twice if it is a second stage."""
    label = f"MODEL.{slot.name} ({type(component).__name__})"
    role = _role_of(slot, component)
    needs = _keys_of(component, "needs", slot.needs, label)
    gives = _keys_of(component, "gives", slot.gives, label)
    if set(gives) & set(_PROPOSAL_KEYS):
        problem = f"{label} gives RoIs, but the second stage picks those itself, and matches them with the labels"
        raise ConfigError(problem, fix="give `candidates` instead")
    # These two return their predictions and not the batch, so they add nothing else to it.
    returns_predictions = role in (Role.DENSE_HEAD, Role.ROI_HEAD)
    declares_gives = returns_predictions or _declares(component, "gives")
    call = Call(slot, label, role, needs, gives, _declares(component, "needs"), declares_gives)
    if role is not Role.ROI_HEAD:
        return [call]
    proposals = Call(slot, label, Role.PROPOSALS, needs=("candidates",), gives=_PROPOSAL_KEYS)
    return [proposals, dataclasses.replace(call, needs=("rois", *needs), gives=("candidates",))]


def data_keys(layout: Layout) -> set[str]:
    """List the keys that a batch may have before any component has run."""
    keys = {*_FRAME_KEYS, *layout.extra_keys}
    if layout.voxel_caps:
        keys.update(_VOXEL_KEYS)
    if layout.images:
        keys.update(_CAMERA_KEYS)
    if layout.lifted_channels:
        keys.update(_LIFTED_KEYS)
    return keys


def in_running_order(calls: Sequence[Call], from_data: Collection[str]) -> list[Call]:
    """Put the calls in the order in which they run.

    Args:
        calls: The calls in the order of their slots.
        from_data: The keys that a batch brings.

    Returns:
        The calls, each as early as the order of the slots and its needs allow.

    Raises:
        ConfigError: If nothing gives a key that is needed, or if components wait for each other.
    """
    _refuse_unread_cameras(calls)
    waits_for = _dependencies(calls, from_data)
    sorter = graphlib.TopologicalSorter(waits_for)
    try:
        sorter.prepare()
    except graphlib.CycleError as error:
        raise _cycle_error(calls, waits_for, cycle=error.args[1]) from None

    ordered = []
    ready: set[int] = set()
    while sorter.is_active():
        ready.update(sorter.get_ready())
        position = min(ready)
        ready.remove(position)
        sorter.done(position)
        unconfirmed = _unconfirmed_needs(calls, position, from_data)
        ordered.append(dataclasses.replace(calls[position], unconfirmed=unconfirmed))
    return ordered


def unmet_need(call: Call, key: str) -> ConfigError:
    """Make the error for a key that a component needs and nothing gives."""
    problem = f"{call.label} needs {key}, which neither the data nor another component gives"
    if key in _VOXEL_KEYS:
        return ConfigError(problem, fix="use transform_points_to_voxels in DATA_PROCESSOR")
    if key in _CAMERA_KEYS:
        return ConfigError(problem, fix="add a DATA_CONFIG.CAMERA_CONFIG")
    if key in _LIFTED_KEYS:
        return ConfigError(problem, fix="add DATA_CONFIG.VIRTUAL_POINTS, with a 2D detector's DETECTIONS_2D")
    if key in _PROPOSAL_KEYS:
        return ConfigError(problem, fix="add a MODEL.ROI_HEAD")
    givers = []
    for slot, registry in REGISTRIES.items():
        names = [name for name, kind in registry.classes.items() if key in getattr(kind, "gives", ())]
        if names and slot != call.slot.name:
            givers.append(f"a MODEL.{slot} such as {names[0]}")
    if givers:
        return ConfigError(problem, fix=f"use {first_few(givers)}")
    fix = "add a component that lists it in `gives`; if your batches bring it, list it in the layout's `extra_keys`"
    return ConfigError(problem, fix=fix)


def _refuse_unread_cameras(calls: Sequence[Call]) -> None:
    """A model without its fuser would train and score as if it had no cameras."""
    for position, call in enumerate(calls):
        later = calls[position + 1 :]
        is_read = any(set(call.gives) & set(other.needs) for other in later)
        may_be_read = is_read or any(other.role is Role.FEATURES and not other.declares_needs for other in later)
        if call.slot.name in CAMERA_SLOTS and call.declares_gives and not may_be_read:
            problem = f"{call.label} gives {', '.join(call.gives)}, which no component reads"
            fix = f"fill all of {', '.join(CAMERA_SLOTS)} or none; a head of yours that reads it lists it in `needs`"
            raise ConfigError(problem, fix=fix)


def _role_of(slot: Slot, component: nn.Module) -> Role:
    """In a head's slot any module is such a head. Elsewhere its class decides."""
    if slot.name == "ROI_HEAD":
        return Role.ROI_HEAD
    if slot.name == "DENSE_HEAD" or isinstance(component, DenseHead):
        return Role.DENSE_HEAD
    if slot.name == "POINT_HEAD" or isinstance(component, PointHead):
        return Role.POINT_HEAD
    return Role.FEATURES


def _defining_class(component: nn.Module, name: str) -> type | None:
    for kind in type(component).__mro__:
        if name in vars(kind):
            return kind
    return None


def _keys_of(component: nn.Module, name: str, default: tuple[str, ...], label: str) -> tuple[str, ...]:
    """Read a component's `needs` or `gives`, or take its slot's if it has none."""
    if name not in vars(component) and _defining_class(component, name) in (None, Component):
        return default
    keys = getattr(component, name)
    if not isinstance(keys, tuple | list) or not all(isinstance(key, str) for key in keys):
        problem = f"{label}: `{name}` must be a tuple of batch keys, but is {keys!r:.60}"
        raise ConfigError(problem, fix='write a single key with a comma, as in ("points",)')
    return tuple(keys)


def _declares(component: nn.Module, name: str) -> bool:
    """Whether `needs` or `gives` was stated for this very `forward`, and not for one that a subclass replaced."""
    if name in vars(component):
        return True
    for kind in type(component).__mro__:
        if name in vars(kind):
            return kind is not Component
        if "forward" in vars(kind):
            return False
    return False


def _dependencies(calls: Sequence[Call], from_data: Collection[str]) -> dict[int, dict[int, str]]:
    """For each call's position, the positions of those that must run before it, each with the reason."""
    waits_for: dict[int, dict[int, str]] = {position: {} for position in range(len(calls))}
    for position, call in enumerate(calls):
        for key in call.gives:
            earlier, _ = _givers(calls, position, key)
            if earlier:
                waits_for[position][earlier[-1]] = f"replaces the {key} of"
        for key in call.needs:
            earlier, later = _givers(calls, position, key)
            if earlier:
                waits_for[position][earlier[-1]] = f"needs {key} from"
            elif later and key not in from_data:
                waits_for[position][later.pop(0)] = f"needs {key} from"
            if later:  # it must not see a value that it was not built for
                waits_for[later[0]].setdefault(position, f"replaces the {key} that is read by")
    return waits_for


def _givers(calls: Sequence[Call], position: int, key: str) -> tuple[list[int], list[int]]:
    """The positions of the calls that give `key`: those before `position`, and those after it."""
    earlier = [other for other in range(position) if key in calls[other].gives]
    later = [other for other in range(position + 1, len(calls)) if key in calls[other].gives]
    return earlier, later


def _unconfirmed_needs(calls: Sequence[Call], position: int, from_data: Collection[str]) -> tuple[str, ...]:
    """The needs of a call that are taken on trust. One that certainly nothing meets is an error."""
    call = calls[position]
    if not call.declares_needs:
        return ()
    promised = set(from_data)
    for other in calls:
        if other is not call and other.declares_gives:
            promised.update(other.gives)
    unconfirmed = tuple(key for key in call.needs if key not in promised)
    follows_undeclared = not all(other.declares_gives for other in calls[:position])
    for key in unconfirmed:
        earlier, later = _givers(calls, position, key)
        if not (earlier or later or follows_undeclared):
            raise unmet_need(call, key)
    return unconfirmed


def _cycle_error(calls: Sequence[Call], waits_for: dict[int, dict[int, str]], cycle: list[int]) -> ConfigError:
    """In `cycle`, each position is followed by one that waits for it, and the last is the first again."""
    lines = ["MODEL: these components wait for each other, so none of them can run first:"]
    for first, waiting in itertools.pairwise(cycle):
        lines.append(f"{calls[waiting].label} {waits_for[waiting][first]} {calls[first].label}")
    return ConfigError("\n    ".join(lines), fix="use another component for one of them, or correct its `needs`")
