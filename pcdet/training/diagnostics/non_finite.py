"""Finds the module in which a NaN or an infinity first arises."""

from collections.abc import Iterator, Mapping
from functools import partial

from torch import Tensor, nn
from torch.autograd.graph import Node
from torch.nn.modules.batchnorm import _BatchNorm
from torch.utils.hooks import RemovableHandle

from pcdet.sparse import SparseConvTensor


class NonFiniteFinder:
    """Run forward and backward in its `with` block, then read `finding`. It reads the device at every module.

    In forward, it checks what goes into and comes out of each module. For backward, each node of the autograd graph
    is watched on behalf of the innermost module that made it.

    Attributes:
        finding: where the first non-finite value arose, in words. None if all were finite.
    """

    def __init__(self, model: nn.Module) -> None:
        self.finding: str | None = None
        self._names = {module: f"{name} ({type(module).__name__})" for name, module in model.named_modules()}
        self._names[model] = f"the losses ({type(model).__name__})"
        self._call_stack: list[nn.Module] = []
        self._watched_nodes: set[Node] = set()
        self._hooks: list[RemovableHandle] = []

    def __enter__(self) -> "NonFiniteFinder":
        for module in self._names:
            self._hooks.append(module.register_forward_pre_hook(self._before_forward))
            self._hooks.append(module.register_forward_hook(self._after_forward))
        return self

    def __exit__(self, *_: object) -> None:
        for hook in self._hooks:
            hook.remove()
        for module, name in self._names.items():
            gradients = [parameter.grad for parameter in module.parameters(recurse=False)]
            self._check(gradients, f"the gradient of {name}")
            if isinstance(module, _BatchNorm):
                self._check(list(module.buffers()), f"the running statistics of {name}")

    def _before_forward(self, module: nn.Module, inputs: object) -> None:
        if self._call_stack:
            caller = self._call_stack[-1]
            self._watch_graph(inputs, caller)
            self._check(inputs, f"what {self._names[caller]} passes to {self._names[module]}")
        else:
            self._check(inputs, "the batch")
        self._call_stack.append(module)

    def _after_forward(self, module: nn.Module, _inputs: object, output: object) -> None:
        self._call_stack.pop()
        self._watch_graph(output, module)
        self._check(output, f"the output of {self._names[module]}")

    def _watch_graph(self, values: object, maker: nn.Module) -> None:
        """Put a hook on each node behind `values` that has none yet. Those are the ones that `maker` has added."""
        pending = [tensor.grad_fn for tensor in _tensors_in(values)]
        while pending:
            node = pending.pop()
            if node is None or node in self._watched_nodes:
                continue
            self._watched_nodes.add(node)
            where = f"the gradient of {self._names[maker]}, at {node.name()}"
            node.register_hook(partial(self._after_backward, where))
            pending += [earlier for earlier, _ in node.next_functions]

    def _after_backward(self, where: str, input_gradients: object, _output_gradients: object) -> None:
        self._check(input_gradients, where)

    def _check(self, values: object, where: str) -> None:
        if self.finding is not None:
            return
        if not all(tensor.isfinite().all() for tensor in _tensors_in(values)):
            self.finding = where


def _tensors_in(value: object) -> Iterator[Tensor]:
    """At any depth of dicts, lists and tuples."""
    if isinstance(value, Tensor):
        yield value
    elif isinstance(value, SparseConvTensor):
        yield value.features
    elif isinstance(value, Mapping):
        yield from _tensors_in(list(value.values()))
    elif isinstance(value, list | tuple):
        for item in value:
            yield from _tensors_in(item)
