"""Names a mistake in a data set's class where it is made, since it would otherwise surface deep in a kernel."""

import numpy as np

from pcdet.datasets.scene import Scene
from pcdet.errors import ConfigError
from pcdet.structures.geometry import Array


def check_scene(scene: Scene, class_name: str, columns: int) -> None:
    """Raise a `ConfigError` unless the scene that a class made has arrays of the right types and shapes."""
    if not _is_float32_table(scene.points, widths=(columns,)):
        problem = f"{class_name}.points gave {_describe(scene.points)} for frame {scene.frame_id}"
        raise ConfigError(problem, fix=f"return float32 [N, {columns}], with the columns of src_feature_list")
    check_labels(scene.boxes, scene.names, class_name, scene.frame_id)


def check_labels(boxes: Array, names: Array, class_name: str, frame_id: str) -> None:
    """Likewise for what its `labels` gave."""
    if not _is_float32_table(boxes, widths=(7, 9)):
        problem = f"{class_name}.labels gave {_describe(boxes)} as the boxes of frame {frame_id}"
        fix = "return float32 [M, 7], or [M, 9] with velocities; `.reshape(-1, 7)` does that even if M is 0"
        raise ConfigError(problem, fix=fix)
    if not isinstance(names, np.ndarray) or names.shape != (len(boxes),):
        problem = f"{class_name}.labels gave {_describe(names)} as the names of frame {frame_id}"
        raise ConfigError(problem, fix=f"return np.array(names, str), with one for each of the {len(boxes)} boxes")


def _is_float32_table(values: object, widths: tuple[int, ...]) -> bool:
    if not isinstance(values, np.ndarray):
        return False
    return values.dtype == np.float32 and values.ndim == 2 and values.shape[1] in widths


def _describe(values: object) -> str:
    if isinstance(values, np.ndarray):
        return f"{values.dtype} {list(values.shape)}"
    return f"a {type(values).__name__}"
