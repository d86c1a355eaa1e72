"""A file of `pcdet export --end_to_end`, opened in place of a checkpoint."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from torch import nn

from pcdet.errors import CheckpointError, ConfigError, PcdetError, import_extra
from pcdet.experiment import Experiment
from pcdet.io.checkpoints import read_checkpoint
from pcdet.io.documents import expecting
from pcdet.models import Batch, Detections

FORMAT_VERSION = 1
METADATA_KEY = "pcdet"
# The tensors inside the file at which a scan is in the model's frame, and at which the boxes still are.
NETWORK_INPUT = "model_points"
NETWORK_OUTPUTS = ("model_boxes", "scores", "labels")
OUTER_STAGES = ("scan/", "result/")  # how the names of the tensors before and after those begin

_NETWORK = "onnx_network"  # its key in what `read_model_file` gives


def is_exported(path: Path) -> bool:
    """Whether the file's name says that it is ONNX."""
    return path.suffix.lower() == ".onnx"


def read_model_file(path: Path) -> dict[str, Any]:
    """Read a checkpoint, or an exported file as one that has a `config` and `thresholds`, but no `model_state`.

    Raises:
        PcdetError: If the file is unreadable, or is not one of `--end_to_end`.
    """
    if not is_exported(path):
        return read_checkpoint(path)
    onnx = import_extra("onnx", "export", "an ONNX file")
    fix = "write it with `pcdet export --end_to_end`"
    try:
        model = onnx.load(path, load_external_data=False)
    except Exception as error:  # that of the file system, or of protobuf
        raise CheckpointError(f"cannot read it as ONNX ({error!s:.200})", path=path, fix=fix) from error

    with expecting("an export of pcdet", path, fix):
        metadata = json.loads({entry.key: entry.value for entry in model.metadata_props}[METADATA_KEY])
        if metadata["format_version"] > FORMAT_VERSION:
            raise CheckpointError("the file is from a later pcdet", path=path, fix="upgrade pcdet")
        if not metadata.get("end_to_end"):
            raise CheckpointError("the file ends before NMS, and takes no raw scan", path=path, fix=fix)
        stored = {key: metadata[key] for key in ("config", "scans", "thresholds", "scan_profile")}
        return stored | {_NETWORK: _network_of(model)}


def _network_of(model: Any) -> bytes:
    """Cut the first and the last stage off an `onnx.ModelProto`."""
    graph = model.graph
    for position, node in reversed(list(enumerate(graph.node))):
        if any(name.startswith(OUTER_STAGES) for name in (*node.input, *node.output)):
            del graph.node[position]
    values = {value.name: value for value in (*graph.value_info, *graph.output)}
    graph.input[0].CopyFrom(values[NETWORK_INPUT])
    graph.output[0].CopyFrom(values[NETWORK_OUTPUTS[0]])
    return model.SerializeToString()


def open_session(content: bytes) -> Any:
    """Load an ONNX model into onnxruntime, on the CPU, with as many threads as torch has."""
    onnxruntime = import_extra("onnxruntime", "export", "an ONNX file")
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = torch.get_num_threads()
    options.log_severity_level = 3  # errors only
    return onnxruntime.InferenceSession(content, options, providers=["CPUExecutionProvider"])


class ExportedDetector(nn.Module):
    """Runs the file's network in onnxruntime, and is called like a `Detector` in evaluation mode.

    It takes over after the pipeline, where the scan is in the model's frame. So every data set, and every flag for
    unfamiliar scans, works as with a checkpoint.

    Args:
        experiment: The config, whose data may differ from the file's.
        stored: What `read_model_file` gave.
        path: The file, for messages.
        device: Where the caller wants it to run.
        amp_dtype: The type that the caller wants for mixed precision, if any.

    Attributes:
        settings: The checked MODEL block.

    Raises:
        ConfigError: If the config asks for another model than the file has, or the caller for a GPU.
    """

    def __init__(
        self,
        experiment: Experiment,
        stored: Mapping[str, Any],
        path: Path,
        device: torch.device,
        amp_dtype: torch.dtype | None,
    ) -> None:
        super().__init__()
        if device.type != "cpu" or amp_dtype is not None:
            raise ConfigError(
                "pcdet runs an ONNX file in float32 on the CPU",
                path=path,
                fix="give --device cpu, and no other precision",
            )
        exported = Experiment(stored["config"], path)
        has_same_grid = exported.pipelines[False].layout == experiment.pipelines[False].layout
        if not has_same_grid or json.loads(json.dumps(experiment.config["MODEL"])) != stored["config"]["MODEL"]:
            problem = "the config's MODEL, classes or grid differ from those that are fixed in this file"
            raise ConfigError(problem, path=path, fix="change only the data's keys, or export again with the new ones")
        self.settings = experiment.build_model().settings
        self.device_marker = nn.Parameter(torch.zeros(0))  # batches go where a model's parameters are
        try:
            self._session = open_session(stored[_NETWORK])
        except PcdetError:
            raise
        except Exception as error:
            raise CheckpointError(f"onnxruntime refuses it ({error!s:.200})", path=path, fix="export again") from error

    def forward(self, batch: Batch) -> tuple[list[Detections], dict[str, int]]:
        """Each frame's detections, and no counts of recall."""
        points = batch["points"]
        frames: list[Detections] = []
        for frame in range(batch["batch_size"]):
            outputs = self._session.run(None, {NETWORK_INPUT: points[points[:, 0] == frame, 1:].numpy()})
            boxes, scores, labels = map(torch.from_numpy, outputs)
            if scores.isnan().any():
                raise FloatingPointError("the model's scores are NaN")
            frames.append({"pred_boxes": boxes, "pred_scores": scores, "pred_labels": labels})
        return frames, {}
