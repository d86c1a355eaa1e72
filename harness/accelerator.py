"""A second torch device, `sim`, that computes on the host. Importing this registers it, once for the process.

Like a GPU it refuses to mix devices and to give arrays, and it counts the reads that would make the host wait.
Its errors are sticky, like CUDA's: after `context.fail`, every call fails until `context.renew`.
"""

from collections import Counter
from contextlib import contextmanager
from unittest import mock

import torch
from torch.overrides import TorchFunctionMode
from torch.utils import _pytree as pytree
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.backend_registration import _setup_privateuseone_for_python_backend

from ops_cuda.launch import Kernel

_setup_privateuseone_for_python_backend("sim")
DEVICE, HOST = torch.device("sim", 0), torch.device("cpu")
ALWAYS_WAIT = ("_local_scalar_dense", "is_nonzero", "equal", "nonzero", "masked_select", "bincount")
INDEXING = ("index", "index_put", "index_put_", "_index_put_impl_")
ON_HOST = {
    torch.ops.aten.convolution_overrideable.default: torch.ops.aten.convolution.default,
    torch.ops.aten.convolution_backward_overrideable.default: lambda gradient, x, weight, *more: (
        torch.ops.aten.convolution_backward(gradient, x, weight, [gradient.shape[1]], *more)
    ),
}
host_reads, launches, operators = Counter(), Counter(), Counter()

# torch adds this to every CUDA error, whatever its cause.
HINT = "\nCompile with `TORCH_USE_CUDA_DSA` to enable device-side assertions."


class Context:
    def __init__(self):
        self.renew()

    def renew(self):
        """As a new process would."""
        self.error = None
        self.first_seen_as = None

    def fail(self, error="device-side assert triggered", first_seen_as=None):
        """A kernel has gone wrong. The next call reports it, perhaps in a library's words."""
        self.error = f"CUDA error: {error}{HINT}"
        self.first_seen_as = first_seen_as

    def check(self):
        # torch aborts if a device that is written in Python raises within backward, so that waits for its end.
        if self.error and torch._C._current_graph_task_id() < 0:
            message = self.first_seen_as or self.error
            self.first_seen_as = None
            raise RuntimeError(message)


context = Context()


class Remote(torch.Tensor):
    __torch_function__ = torch._C._disabled_torch_function_impl

    @staticmethod
    def __new__(cls, values):
        layout = {"strides": values.stride(), "storage_offset": values.storage_offset(), "dtype": values.dtype}
        tensor = torch.Tensor._make_wrapper_subclass(cls, values.shape, device=DEVICE, **layout)
        tensor.stored = values
        return tensor

    @classmethod
    def __torch_dispatch__(cls, operator, types, args=(), kwargs=None):
        return execute(operator, args, kwargs or {})

    def tolist(self):
        return self.cpu().tolist()


def stored(tree):
    return pytree.tree_map_only(Remote, lambda tensor: tensor.stored, tree)


def waits(name, args, kwargs):
    if name in INDEXING:  # a mask has to be counted first
        return any(index is not None and index.dtype == torch.bool for index in args[1])
    if name == "repeat_interleave":
        return kwargs.get("output_size") is None
    to_host = kwargs.get("device") == HOST or (name == "copy_" and not isinstance(args[0], Remote))
    return name in ALWAYS_WAIT or "unique" in name or (to_host and name in ("_to_copy", "copy_"))


def execute(operator, args, kwargs):
    name = operator.overloadpacket.__name__
    tensors = [leaf for leaf in pytree.tree_leaves((args, kwargs)) if isinstance(leaf, torch.Tensor)]
    is_remote = any(isinstance(tensor, Remote) for tensor in tensors)
    if is_remote:
        operands = [args[0], *args[2:3]] if name in INDEXING else [] if name == "copy_" else tensors
        if any(tensor.ndim and not isinstance(tensor, Remote) for tensor in operands):
            raise RuntimeError(f"{operator}: Expected all tensors to be on the same device")
        host_reads.update([name] * waits(name, args, kwargs))
    if kwargs.get("device") is not None and kwargs["device"].type != "meta":
        is_remote, kwargs = kwargs["device"].type == DEVICE.type, kwargs | {"device": HOST}
    elif kwargs.get("device") is not None:
        is_remote = False
    if not operator.is_view and (is_remote or any(isinstance(tensor, Remote) for tensor in tensors)):
        context.check()
    operators.update([name] * (is_remote and not operator.is_view and "empty" not in name and name != "_unsafe_view"))
    result = ON_HOST.get(operator, operator)(*stored(args), **stored(kwargs))
    if name.endswith("_") and isinstance(result, torch.Tensor):
        return args[0]
    return pytree.tree_map_only(torch.Tensor, Remote, result) if is_remote else result


class Factories(TorchDispatchMode):
    """An operator without tensor arguments would never reach `Remote`."""

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        return execute(operator, args, kwargs or {})


class FromPython(TorchFunctionMode):
    """Nor would a tensor that is made from Python's numbers."""

    def __torch_function__(self, function, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        if function is torch.Tensor.new_tensor and isinstance(args[0], Remote):
            return args[0].stored.new_tensor(*args[1:], **kwargs).to(DEVICE)
        if function is torch.tensor and kwargs.get("device") == DEVICE:
            return function(*args, **kwargs | {"device": None}).to(DEVICE)
        result = function(*args, **kwargs)
        if function is torch.Tensor.backward:
            context.check()
        return result


@contextmanager
def unplugged():
    with torch.utils._python_dispatch._disable_current_modes(), torch._C.DisableTorchFunction():
        yield


@contextmanager
def plugged_in():
    """Kernels are interpreted on the stored values, once their launcher has run on the device's tensors."""
    launch = Kernel.__call__

    def interpreted(kernel, grid, *arguments, **constants):
        devices = {argument.device for argument in arguments if isinstance(argument, torch.Tensor)}
        if len(devices) > 1:
            raise RuntimeError(f"{kernel.name}: Expected all tensors to be on the same device")
        if devices == {DEVICE}:
            context.check()
        launches.update([kernel.name] * (devices == {DEVICE}))
        with unplugged():
            launch(kernel, grid, *stored(arguments), **constants)

    with Factories(), FromPython(), mock.patch.object(Kernel, "__call__", interpreted):
        yield
