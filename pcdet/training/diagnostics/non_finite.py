"""Finds the module in which a NaN or an infinity first arises."""

from collections.abc import Iterator, Mapping
from functools import partial
from typing import Any

from torch import Tensor, nn

from pcdet.sparse import SparseConvTensor


class NonFiniteFinder:
    """Run forward and backward in its `with` block, then read `finding`. It reads the device at every module.

    Each node of the autograd graph is watched on behalf of the innermost module that made it.
    """

    def __init__(self, model: nn.Module) -> None:
        self.finding: str | None = None
        self._model = model
        self._names = {module: f"{name} ({type(module).__name__})" for name, module in model.named_modules()}
        self._names[model] = f"the losses ({type(model).__name__})"
        self._running: list[nn.Module] = []
        self._watched: set[Any] = set()

    def __enter__(self) -> "NonFiniteFinder":
        self._hooks = [module.register_forward_pre_hook(self._before) for module in self._names]
        self._hooks += [module.register_forward_hook(self._after) for module in self._names]
        return self

    def __exit__(self, *_: object) -> None:
        for hook in self._hooks:
            hook.remove()
        for module, name in self._names.items():
            self._check([parameter.grad for parameter in module.parameters(recurse=False)], f"the gradient of {name}")
            if isinstance(module, nn.modules.batchnorm._BatchNorm):
                self._check(list(module.buffers()), f"the running statistics of {name}")

    def _before(self, module: nn.Module, inputs: Any) -> None:
        if self._running:
            caller = self._running[-1]
            self._watch(inputs, caller)
            self._check(inputs, f"what {self._names[caller]} passes to {self._names[module]}")
        else:
            self._check(inputs, "the batch")
        self._running.append(module)

    def _after(self, module: nn.Module, _: Any, output: Any) -> None:
        self._running.pop()
        self._watch(output, module)
        self._check(output, f"the output of {self._names[module]}")

    def _watch(self, values: Any, owner: nn.Module) -> None:
        pending = [tensor.grad_fn for tensor in _tensors(values)]
        while pending:
            node = pending.pop()
            if node is not None and node not in self._watched:
                self._watched.add(node)
                node.register_hook(
                    partial(self._after_backward, f"the gradient of {self._names[owner]}, at {node.name()}")
                )
                pending += [earlier for earlier, _ in node.next_functions]

    def _after_backward(self, place: str, gradients: Any, _: Any) -> None:
        self._check(gradients, place)

    def _check(self, values: Any, place: str) -> None:
        if self.finding is None and not all(tensor.isfinite().all() for tensor in _tensors(values)):
            self.finding = place


def _tensors(value: Any) -> Iterator[Tensor]:
    if isinstance(value, Tensor):
        yield value
    elif isinstance(value, SparseConvTensor):
        yield value.features
    elif isinstance(value, Mapping | list | tuple):
        for item in value.values() if isinstance(value, Mapping) else value:
            yield from _tensors(item)
