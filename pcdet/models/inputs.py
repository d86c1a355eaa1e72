"""Works out which of a frame's large arrays a detector reads, so that a loader need not send the others."""

from typing import NamedTuple

from torch import nn
from torch.nn.modules import module as torch_module

from pcdet.models.detector import Detector
from pcdet.models.vfe.mean import MeanVFE
from pcdet.sparse.fused_norm import is_hooked


class ModelInputs(NamedTuple):
    """What a batch has to hold. The default is everything.

    Attributes:
        points: Whether it needs `points`.
        averaged_voxels: If given, the settings of the `MeanVFE` that alone reads `voxels`. The batch may then hold
            that encoder's `voxel_features` in their place.
        images: Whether it needs the cameras' images, if the data has any.
    """

    points: bool = True
    averaged_voxels: MeanVFE.Settings | None = None
    images: bool = True


def inputs_of(model: nn.Module) -> ModelInputs:
    """What a model reads. One with a class, a `forward` or a hook that is not pcdet's might read anything."""
    has_users_code = any(is_hooked(module) or not is_built_in(module) for module in model.modules())
    if has_users_code or _has_global_hooks() or type(model) is not Detector:
        return ModelInputs()

    components = list(model.children())
    tests_with_flips = any(getattr(component, "mirrors", ()) for component in components)
    reads_points = tests_with_flips or bool(_readers(components, "points"))
    reads_images = bool(_readers(components, "camera_images"))
    voxel_readers = _readers(components, "voxels")
    if len(voxel_readers) == 1 and isinstance(voxel_readers[0], MeanVFE):
        return ModelInputs(reads_points, voxel_readers[0].settings, reads_images)
    return ModelInputs(reads_points, images=reads_images)


def _readers(components: list[nn.Module], key: str) -> list[nn.Module]:
    return [component for component in components if key in getattr(component, "needs", ())]


def is_built_in(module: nn.Module) -> bool:
    """Whether its class and its `forward` are pcdet's or torch's. The adapters around users' classes do not count."""
    origins = (type(module).__module__, getattr(module.forward, "__module__", ""))
    is_known = all(origin.startswith(("pcdet.", "torch.nn.")) for origin in origins)
    return is_known and not origins[0].startswith("pcdet.compat.")


def _has_global_hooks() -> bool:
    return bool(torch_module._global_forward_hooks or torch_module._global_forward_pre_hooks)
