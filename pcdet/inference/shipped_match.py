"""Finds the config of a checkpoint that carries none, as those of OpenPCDet do not."""

from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from pcdet.config import load_config
from pcdet.config.paths import SHIPPED_ROOT
from pcdet.config.yaml_format import plain
from pcdet.console import log
from pcdet.errors import CheckpointError, ConfigError
from pcdet.experiment import Experiment
from pcdet.models.slots import SLOTS
from pcdet.models.weights import Weights, fits_exactly

_DRAWS = (Tensor.uniform_, Tensor.normal_, nn.init.uniform_, nn.init.normal_, nn.init.kaiming_uniform_)


class _WithoutDrawing(TorchFunctionMode):
    """Leaves new weights unwritten, so that a model which is built for its shapes costs little time and no memory."""

    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func in _DRAWS:
            return args[0] if args else kwargs["tensor"]
        return func(*args, **(kwargs or {}))


def config_of(checkpoint: Mapping[str, Any], path: Path) -> tuple[dict[str, Any], Path]:
    """The checkpoint's own config, or else the one shipped config whose keys and shapes it has, with a warning.

    Args:
        checkpoint: The content of the file.
        path: The file.

    Returns:
        A copy of the config, and the file that it is from.

    Raises:
        CheckpointError: If it carries no config, and no shipped one fits or several do.
    """
    if isinstance(checkpoint.get("config"), Mapping):
        return plain(checkpoint["config"]), path

    weights = checkpoint["model_state"]
    files = sorted(file for file in SHIPPED_ROOT.glob("cfgs/*/*.yaml") if file.parent.name != "dataset_configs")
    fitting = [experiment for file in files if (experiment := _fitting_experiment(file, weights))]
    if not fitting:
        problem = "the checkpoint carries no config, and its weights fit none of those that ship with pcdet"
        raise CheckpointError(problem, path=path, fix="give the model's YAML with --cfg")
    if len(fitting) > 1:
        listed = "".join(f"\n    {_describe(experiment)}" for experiment in fitting)
        problem = f"the checkpoint carries no config, and its weights fit {len(fitting)} shipped ones:{listed}"
        raise CheckpointError(problem, path=path, fix="give the one that it was trained with as --cfg")

    [experiment] = fitting
    log.warning(
        f"{path} carries no config, so the only shipped one that its weights fit is used: {_describe(experiment)}. "
        "Weights do not fix those values. If it was trained with others, its boxes are wrong: give its YAML with --cfg."
    )
    return experiment.config, experiment.config_file


def _fitting_experiment(file: Path, weights: Weights) -> Experiment | None:
    config = load_config(file)
    components = {slot.attribute for name, slot in SLOTS.items() if config["MODEL"].get(name)}
    if not {key.partition(".")[0] for key in weights if "." in key} <= components:  # which is quicker than building
        return None
    try:
        experiment = Experiment(config, file)
        with _WithoutDrawing():
            model = experiment.build_model()
    except ConfigError:  # a plugin has put a class of its own under one of the config's names
        return None
    return experiment if fits_exactly(model, weights) else None


def _describe(experiment: Experiment) -> str:
    """A config's name, and what it assumes that no weight's shape shows."""
    layout = experiment.pipelines[False].layout
    name = experiment.config_file.relative_to(SHIPPED_ROOT).as_posix()
    text = f"{name}, with the range {list(layout.grid.point_range)}"
    if layout.grid.cells != (1, 1, 1):
        text += f", voxels of {list(layout.grid.voxel_size)}"
    return f"{text} and the classes {', '.join(layout.class_names)}"
