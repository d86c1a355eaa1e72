"""Makes an operator one node, `torch.ops.pcdet.<name>`, in the graphs of `torch.export` and `torch.compile`.

Only tracers and the graphs that they make go through torch's dispatcher. An ordinary call goes straight to its kernel,
which is quicker. The registration is by `torch.library.Library`, because the first call of a
`torch.library.custom_op` imports torch's compiler and Triton, which takes seconds.
"""

import inspect
import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from types import MappingProxyType
from typing import Any, NamedTuple, NoReturn, get_args, get_type_hints

import torch
from torch import Tensor

from pcdet.errors import ConfigError
from pcdet.ops.probe import as_tensors
from pcdet.ops.window import Shape, Window

_NAMESPACE = "pcdet"
_library = torch.library.Library(_NAMESPACE, "FRAGMENT")

stand_ins: ContextVar[Mapping[str, Callable[..., Any]]] = ContextVar("stand_ins", default=MappingProxyType({}))


@contextmanager
def standing_in(functions: Mapping[str, Callable[..., Any]]) -> Iterator[None]:
    """Within the block, `torch.export` traces these functions in place of the operators of their names."""
    token = stand_ins.set(functions)
    try:
        yield
    finally:
        stand_ins.reset(token)


def _unchanged(value: Any) -> Any:
    return value


def _flatten_window(window: Window) -> list[int]:
    return list(itertools.chain(*window))


def _unflatten_window(values: Sequence[int]) -> Window:
    return Window(tuple(values[0:3]), tuple(values[3:6]), tuple(values[6:9]), tuple(values[9:12]))


class _SchemaType(NamedTuple):
    """A Python type's name in torch's schemas, and how a value gets into a graph and back out."""

    name: str
    to_graph: Callable[[Any], Any] = _unchanged
    from_graph: Callable[[Any], Any] = _unchanged


_SCHEMA_TYPES: dict[object, _SchemaType] = {
    Tensor: _SchemaType("Tensor"),
    int: _SchemaType("SymInt"),  # so that a row count can stay symbolic
    float: _SchemaType("float"),
    bool: _SchemaType("bool"),
    Shape: _SchemaType("SymInt[]", list, tuple),
    Window: _SchemaType("int[]", _flatten_window, _unflatten_window),
}


def define_torch_operator(
    reference: Callable[..., Any], run: Callable[..., Any], fake: Callable[..., Any]
) -> Callable[..., Any]:
    """Registers an operator with torch.

    Args:
        reference: Its name and annotations give the schema.
        run: Computes the results when a graph is executed.
        fake: Gives empty results while one is traced.

    Returns:
        A function with the reference's signature, which calls the registered operator.
    """
    name = reference.__name__
    types = _parameter_types(reference)

    def from_graph(arguments: Sequence[Any]) -> list[Any]:
        return [kind.from_graph(value) for kind, value in zip(types.values(), arguments, strict=True)]

    def execute(*arguments: Any) -> Any:
        return _with_plain_layout(run(*from_graph(arguments)))

    def infer_shapes(*arguments: Any) -> Any:
        return fake(*from_graph(arguments))

    def refuse_backward(*_: object) -> NoReturn:  # torch's default is a warning, and a gradient with a hole in it
        raise RuntimeError(f"{_NAMESPACE}::{name} has no gradient in an exported program: train the module itself")

    parameters = ", ".join(f"{kind.name} {parameter}" for parameter, kind in types.items())
    _library.define(f"{name}({parameters}) -> {_result_schema(reference)}")
    _library.impl(name, execute, "CompositeExplicitAutograd")
    torch.library.register_fake(f"{_NAMESPACE}::{name}", infer_shapes, lib=_library)
    torch.library.register_autograd(f"{_NAMESPACE}::{name}", refuse_backward, lib=_library)
    registered = getattr(getattr(torch.ops, _NAMESPACE), name).default

    def call(*arguments: Any) -> Any:
        return registered(*[kind.to_graph(value) for kind, value in zip(types.values(), arguments, strict=True)])

    return call


def _parameter_types(reference: Callable[..., Any]) -> dict[str, _SchemaType]:
    annotations = get_type_hints(reference)
    types = {}
    for parameter in inspect.signature(reference).parameters:
        if annotations.get(parameter) not in _SCHEMA_TYPES:
            problem = f"the operator {reference.__name__} has a parameter that no graph can hold, {parameter}"
            raise ConfigError(problem, fix="annotate it as Tensor, int, float, bool or tuple[int, ...]")
        types[parameter] = _SCHEMA_TYPES[annotations[parameter]]
    return types


def _result_schema(reference: Callable[..., Any]) -> str:
    annotation = get_type_hints(reference).get("return")
    if annotation is Tensor:
        return "Tensor"
    members = get_args(annotation)
    if len(members) < 2 or any(member is not Tensor for member in members):
        problem = f"the operator {reference.__name__} does not say how many tensors it returns"
        raise ConfigError(problem, fix="annotate its result as Tensor, or like tuple[Tensor, Tensor]")
    return f"({', '.join('Tensor' for _ in members)})"


def _with_plain_layout(results: Any) -> Any:
    """Compiled code relies on the layout of the fake results, while a kernel may return a slice of a larger buffer."""
    plain = []
    for tensor in as_tensors(results):
        if tensor.storage_offset() or not tensor.is_contiguous():
            tensor = tensor.clone(memory_format=torch.contiguous_format)
        plain.append(tensor)
    if isinstance(results, Tensor):
        return plain[0]
    return tuple(plain)
