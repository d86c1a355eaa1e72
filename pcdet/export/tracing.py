"""From a module to an ONNX model of standard operators."""

import contextlib
import io
import logging
import warnings
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from pcdet.errors import PcdetError, import_extra
from pcdet.export.operators import STAND_INS
from pcdet.ops.self_check import summarise_error
from pcdet.ops.tracing import standing_in


def trace(module: nn.Module, example: Mapping[str, Tensor], rows: Sequence[str | None], outputs: Sequence[str]) -> Any:
    """Trace a module. The result is for handing on, so it names none of this machine's folders.

    Args:
        module: In evaluation mode, on the CPU.
        example: Its inputs, by their names in the file. Each has several rows.
        rows: For each input, the name of its first axis if the length of that varies, and else None.
        outputs: The outputs' names in the file.

    Returns:
        An `onnx.ModelProto`.

    Raises:
        PcdetError: If the libraries are missing, or the module does something that ONNX cannot hold.
    """
    import_extra("onnx", "export", "the export")
    import_extra("onnxscript", "export", "the export")
    from pcdet.export.translations import OPSET, TRANSLATIONS

    with _quietly(), _without_bookkeeping(), standing_in(STAND_INS), torch.no_grad():
        try:
            shapes = tuple(name and {0: torch.export.Dim.DYNAMIC} for name in rows)
            traced = torch.export.export(module, tuple(example.values()), dynamic_shapes=shapes)
            program = torch.onnx.export(
                traced,
                input_names=list(example),
                output_names=list(outputs),
                opset_version=OPSET,
                custom_translation_table=TRANSLATIONS,
            )
        except PcdetError:
            raise
        except Exception as error:  # a plugin's module may do anything
            problem = f"torch could not turn the model into ONNX: {summarise_error(error)}"
            raise PcdetError(problem, fix="use only layers that torch.onnx.export can trace") from error

    assert program is not None
    graph = program.model.graph
    for value, name in zip(graph.inputs, rows, strict=True):
        if name and value.shape is not None:
            value.shape = type(value.shape)([name, *value.shape[1:]])
    for node in graph.all_nodes():
        node.metadata_props.clear()
    graph.metadata_props.clear()
    return program.model_proto


@contextlib.contextmanager
def _without_bookkeeping() -> Iterator[None]:
    """ONNX drops the assertions about sizes, so the tracer need not add them."""
    import torch._dynamo.config

    with torch._dynamo.config.patch(do_not_emit_runtime_asserts=True):
        yield


@contextlib.contextmanager
def _quietly() -> Iterator[None]:
    """The exporter reports on each of its passes."""
    logging.disable(logging.WARNING)
    try:
        printed = io.StringIO()
        with warnings.catch_warnings(), contextlib.redirect_stdout(printed), contextlib.redirect_stderr(printed):
            warnings.simplefilter("ignore")
            yield
    finally:
        logging.disable(logging.NOTSET)
