"""Maps the names in a config to classes."""

from collections.abc import Callable, Mapping
from typing import Any, Generic, TypeVar

from pcdet.config.settings import Settings, parse_settings
from pcdet.errors import ConfigError, nearest

T = TypeVar("T")
C = TypeVar("C", bound=type)

UNKNOWN_NAME_FIX = "use a known name, or register a class of your own in a file given with --plugin"

# pcdet 0.1 had none of these. A plugin from then may have a class of its own under such a name, and keeps it.
_NEWER_NAMES = frozenset(
    """
    WaymoDataset Argo2Dataset ONCEDataset sample_points iou DynMeanVFE DynamicVoxelVFE DSVT HEDNet SparseHEDNet UNetV2
    PointNet2MSG VoxelResBackBone8xVoxelNeXt2D PointPillarScatter3d BaseBEVResBackbone SparseCenterHead PointHeadBox
    PointIntraPartOffsetHead PartA2FCHead PointRCNNHead imgaug image_calibrate image_normalize
    ResNet SwinTransformer GeneralizedLSSFPN FPN DepthLSSTransform MultiDepthPainting ConvFuser GatedVoxelFuser
    SimulatedTown SparsePyramid VotingHead
    """.split()  # noqa: SIM905
)


class Registry(Generic[T]):
    """The classes that can fill one place in a config. Each declares its keys in a nested `Settings` class.

    Attributes:
        kind: What the classes are, such as "augmentation", for messages.
        classes: The classes by name. Scripts written for OpenPCDet add to this dict directly, so a class in it need
            not be a `T`.
    """

    def __init__(self, kind: str) -> None:
        self.kind = kind
        self.classes: dict[str, Any] = {}

    def register(self, name: str | None = None) -> Callable[[C], C]:
        """Make a decorator that adds a class under `name`, or else under the class's name."""

        def add(component: C) -> C:
            key = name or component.__name__
            is_taken = key in self.classes and self.classes[key] is not component
            if is_taken and not _gives_way(key, self.classes[key]):
                fix = "give yours another name, or leave out a --plugin that defines it a second time"
                raise ConfigError(f"a {self.kind} named {key} exists already", fix=fix)
            self.classes[key] = component
            return component

        return add

    def __contains__(self, name: object) -> bool:
        return isinstance(name, str) and name in self.classes

    def describe_unknown(self, name: object, where: str) -> str:
        """Say that the key at the path `where` names no known class, and what may have been meant."""
        known = sorted(self.classes)
        similar = nearest(str(name), known)
        if similar:
            hint = f"did you mean {similar}?"
        else:
            hint = f"known: {', '.join(known) or 'none'}"

        if name is None:
            return f"{where} is missing ({hint})"
        return f"{where}: no {self.kind} is named {name} ({hint})"

    def lookup(self, name: object, where: str) -> Any:
        """Return the class called `name`, or raise a `ConfigError` about the key at the path `where`."""
        if name not in self:
            raise ConfigError(self.describe_unknown(name, where), fix=UNKNOWN_NAME_FIX)
        return self.classes[str(name)]

    def build(self, block: Mapping[str, Any], where: str, *arguments: Any) -> T:
        """Construct the class that a block names.

        Args:
            block: `NAME`, and the keys of that class's settings.
            where: The block's dotted path in the config, for messages.
            *arguments: What the constructor takes after its checked settings.
        """
        component = self.lookup(block.get("NAME"), f"{where}.NAME")
        keys = {key: value for key, value in block.items() if key != "NAME"}
        settings_class = getattr(component, "Settings", Settings)
        settings = parse_settings(settings_class, keys, where)
        return component(settings, *arguments)


def _gives_way(name: str, registered: type) -> bool:
    return name in _NEWER_NAMES and registered.__module__.startswith("pcdet.")
