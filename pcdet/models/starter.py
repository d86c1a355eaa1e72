"""The starter model's file, which ships with pcdet. `cfgs/simulated/starter.yaml` trains it."""

from pathlib import Path

from pcdet.io.checkpoints import read_checkpoint, write_checkpoint

STARTER_NAME = "starter"  # in MODEL.PRETRAINED
STARTER_FILE = Path(__file__).with_name("starter.pth")

# The other statistics of the training scans would be those of narrow, simulated views.
_PROFILED = ("in_range", "tilt")


def pack_starter(checkpoint: Path, target: Path = STARTER_FILE) -> None:
    """Write what a predictor needs of a run's checkpoint, with the weights in float16, which halves the file."""
    content = read_checkpoint(checkpoint)
    weights = {key: value.half() if value.ndim > 1 else value for key, value in content["model_state"].items()}
    config = content["config"]
    config["DATA_CONFIG"].pop("DATA_PATH", None)
    profile = {name: content["scan_profile"][name] for name in _PROFILED}
    write_checkpoint(
        target, {"model_state": weights, "config": config, "thresholds": content["thresholds"], "scan_profile": profile}
    )
