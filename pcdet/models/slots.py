"""The slots of a detector: the keys of a config's MODEL block that name a component.

The order of the slots is the order in which components are built. It therefore fixes the order of a checkpoint's
tensors and of an optimiser's state, and the way that layouts flow. Components also run in that order, except where one
has to wait for something that it needs (see `pcdet.models.run_order`).
"""

from dataclasses import dataclass
from typing import Any

from pcdet.config.registry import Registry
from pcdet.errors import ConfigError

# Keys of a MODEL block, in lower case, and attributes of the detector. A slot's attribute must be none of them.
_RESERVED = ("name", "post_processing", "settings", "layout", "global_step", "training")


@dataclass(frozen=True)
class Slot:
    """A place for one component.

    Attributes:
        name: Its key in the MODEL block.
        attribute: The detector's attribute that holds the component, which is also its prefix in checkpoints.
        position: Slots are built in the order of these.
        needs: The batch keys that a component is taken to read if it declares none.
        gives: The batch keys that a component is taken to add if it declares none.
        loss_name: The name in the log of the sum of the component's losses, if it has any.
    """

    name: str
    attribute: str
    position: tuple[int, tuple[str, ...]]
    needs: tuple[str, ...]
    gives: tuple[str, ...]
    loss_name: str


CAMERA_SLOTS = ("IMAGE_BACKBONE", "NECK", "VTRANSFORM", "FUSER")
SLOTS: dict[str, Slot] = {}
REGISTRIES: dict[str, Registry[Any]] = {}


def register_slot(name: str, *, after: str, needs: tuple[str, ...] = (), gives: tuple[str, ...] = ()) -> None:
    """Add a slot, so that a MODEL block can have the key `name` and components can be registered for it.

    The component becomes the detector's attribute `name.lower()`. Slots that come after the same one are ordered by
    name, so that a checkpoint does not depend on the order in which plugins are loaded.

    Args:
        name: The key, in capitals, such as `RADAR_ENCODER`.
        after: The slot that it follows. Its component is built from the layout that the slots up to there pass on.
        needs: The batch keys that a component in it reads, unless the component declares its `needs`.
        gives: The batch keys that a component in it adds, unless the component declares its `gives`.

    Raises:
        ConfigError: If the name is taken or is no identifier in capitals, or if there is no slot `after`.
    """
    attribute = name.lower()
    if not name.isidentifier() or not name.isupper():
        raise ConfigError(f"a slot cannot be named {name!r}", fix="use capitals and underscores, as in RADAR_ENCODER")
    taken = {*_RESERVED, *(slot.attribute for slot in SLOTS.values())}
    if name in SLOTS or attribute in taken:
        raise ConfigError(f"the name {name} is taken, so no new slot can have it", fix="give yours another name")
    if after not in SLOTS:
        raise ConfigError(f"there is no slot named {after}", fix=f"put {name} after one of {', '.join(slot_names())}")
    built_in, followers = SLOTS[after].position
    _add(Slot(name, attribute, (built_in, (*followers, name)), needs, gives, f"{attribute}_loss"))


def slot_names() -> list[str]:
    """List the slots in the order in which their components are built."""
    return sorted(SLOTS, key=lambda name: SLOTS[name].position)


def _add(slot: Slot) -> None:
    SLOTS[slot.name] = slot
    REGISTRIES[slot.name] = Registry(f"{slot.name} component")


def _add_built_in(
    name: str, attribute: str, needs: tuple[str, ...], gives: tuple[str, ...], loss_name: str | None = None
) -> None:
    _add(Slot(name, attribute, (len(SLOTS), ()), needs, gives, loss_name or f"{attribute}_loss"))


# The names, their order and the attributes are OpenPCDet's, so its configs and checkpoints fit.
_add_built_in("VFE", "vfe", needs=("points",), gives=("voxel_features",))
_add_built_in("BACKBONE_3D", "backbone_3d", needs=("voxel_features",), gives=("encoded_spconv_tensor",))
_add_built_in("MAP_TO_BEV", "map_to_bev_module", needs=("encoded_spconv_tensor",), gives=("spatial_features",))
_add_built_in("PFE", "pfe", needs=("points",), gives=("keypoints", "point_features"))
_add_built_in("IMAGE_BACKBONE", "image_backbone", needs=("camera_images",), gives=("image_features",))
_add_built_in("NECK", "neck", needs=("image_features",), gives=("image_fpn",))
_add_built_in("VTRANSFORM", "vtransform", needs=("image_fpn",), gives=("spatial_features_img",))
_add_built_in("FUSER", "fuser", needs=("spatial_features",), gives=("spatial_features",))
_add_built_in("BACKBONE_2D", "backbone_2d", needs=("spatial_features",), gives=("spatial_features_2d",))
_add_built_in("DENSE_HEAD", "dense_head", needs=("spatial_features_2d",), gives=("candidates",), loss_name="rpn_loss")
_add_built_in("POINT_HEAD", "point_head", needs=("point_features",), gives=("point_logits",), loss_name="point_loss")
_add_built_in("ROI_HEAD", "roi_head", needs=("rois",), gives=("candidates",), loss_name="rcnn_loss")
