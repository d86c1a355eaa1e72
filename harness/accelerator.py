"""A second torch device, `sim`, that computes on the host. Importing this registers it, once for the process.

Like a GPU it refuses to mix devices and to give arrays, and it counts the stalls: the calls that would make the host
wait, which are reads and blocking uploads.
Like Apple's GPUs, it has no float64.
Its errors are sticky, like CUDA's: after `context.fail`, every call fails until `context.renew`.
"""

from collections import Counter
from contextlib import contextmanager
from unittest import mock

import torch
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.backend_registration import _setup_privateuseone_for_python_backend
from torch.utils.checkpoint import set_checkpoint_early_stop

from ops_cuda.launch import Kernel

_setup_privateuseone_for_python_backend("sim")
torch.sim.get_amp_supported_dtype = lambda: [torch.float16, torch.bfloat16]  # recomputation asks for it
DEVICE = torch.device("sim", 0)
HOST = torch.device("cpu")
ALWAYS_WAIT = ("_local_scalar_dense", "is_nonzero", "equal", "nonzero", "masked_select", "bincount")
INDEXING = ("index", "index_put", "index_put_", "_index_put_impl_")

stalls = Counter()  # by the name of torch's operator, after "upload in" for a blocking upload
launches = Counter()  # of pcdet's kernels, by name
operators = Counter()  # those of torch that would launch a kernel, by name

# torch adds this to every CUDA error, whatever its cause.
HINT = "\nCompile with `TORCH_USE_CUDA_DSA` to enable device-side assertions."


class Context:
    """The device's error state, like that of a CUDA context."""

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
        """Raises the sticky error, if there is one."""
        # torch aborts if a device that is written in Python raises within backward, so that waits for its end.
        if self.error and torch._C._current_graph_task_id() < 0:
            message = self.first_seen_as or self.error
            self.first_seen_as = None
            raise RuntimeError(message)


context = Context()


class Remote(torch.Tensor):
    """A tensor on the device. Its values are in `stored`, an ordinary tensor on the host."""

    __torch_function__ = torch._C._disabled_torch_function_impl

    @staticmethod
    def __new__(cls, values):
        if values.dtype == torch.float64:
            raise TypeError("the device has no float64")
        layout = {"strides": values.stride(), "storage_offset": values.storage_offset(), "dtype": values.dtype}
        tensor = torch.Tensor._make_wrapper_subclass(cls, values.shape, device=DEVICE, **layout)
        tensor.stored = values
        return tensor

    @classmethod
    def __torch_dispatch__(cls, operator, types, args=(), kwargs=None):
        return execute(operator, args, kwargs or {})

    def tolist(self):
        return self.cpu().tolist()


def map_tensors(function, tree):
    """Applies it to each tensor in nested lists, tuples and dicts. torch's pytree is too slow for every call."""
    if isinstance(tree, torch.Tensor):
        return function(tree)
    if type(tree) in (list, tuple):
        return type(tree)(map_tensors(function, item) for item in tree)
    if type(tree) is dict:
        return {key: map_tensors(function, item) for key, item in tree.items()}
    return tree


def stored(tree):
    """The same nested containers, with each of the device's tensors replaced by its values."""
    return map_tensors(lambda tensor: getattr(tensor, "stored", tensor), tree)


def _convolution_backward(gradient, x, weight, *others):
    return torch.ops.aten.convolution_backward(gradient, x, weight, [gradient.shape[1]], *others)


# torch leaves these operators to each new device, so the host has none of that name.
HOST_EQUIVALENTS = {
    torch.ops.aten.convolution_overrideable.default: torch.ops.aten.convolution.default,
    torch.ops.aten.convolution_backward_overrideable.default: _convolution_backward,
}


def _is_host_read(name, args, kwargs):
    """Whether the host would have to wait for a GPU in this call."""
    if name in INDEXING:  # a mask has to be counted first
        return any(index is not None and index.dtype == torch.bool for index in args[1])
    if name == "repeat_interleave":
        return kwargs.get("output_size") is None
    if name == "_to_copy":
        return kwargs.get("device") == HOST
    if name == "copy_":
        return not isinstance(args[0], Remote)
    return name in ALWAYS_WAIT or "unique" in name


def _is_blocking_upload(name, args, kwargs):
    """Whether the call copies from the host and waits for the copy, and so for all kernels before it."""
    if name == "_to_copy":
        is_upload = not isinstance(args[0], Remote) and getattr(kwargs.get("device"), "type", "") == DEVICE.type
        return is_upload and not kwargs.get("non_blocking")
    if name == "copy_":
        return isinstance(args[0], Remote) and not isinstance(args[1], Remote) and not any(args[2:])
    if name in INDEXING and isinstance(args[0], Remote):  # torch moves the indices and the value by itself
        return any(tensor is not None and not isinstance(tensor, Remote) for tensor in [*args[1], *args[2:3]])
    return False


def _refuse_mixed_devices(operator, name, args, tensors):
    """As on a GPU, a copy may cross devices, and indices and scalars may lie on the host."""
    if name == "copy_":
        return
    if name in INDEXING:
        tensors = [args[0], *args[2:3]]
    if any(tensor.ndim and not isinstance(tensor, Remote) for tensor in tensors):
        raise RuntimeError(f"{operator}: Expected all tensors to be on the same device")


def _launches_a_kernel(operator, name):
    return not operator.is_view and "empty" not in name and name != "_unsafe_view"


def execute(operator, args, kwargs):
    """Runs one of torch's operators on the host, with the checks and the counts of the device."""
    name = operator.overloadpacket.__name__
    tensors = []
    map_tensors(tensors.append, (args, kwargs))
    reads_device = any(isinstance(tensor, Remote) for tensor in tensors)
    if reads_device:
        _refuse_mixed_devices(operator, name, args, tensors)
        if _is_host_read(name, args, kwargs):
            stalls[name] += 1
    if _is_blocking_upload(name, args, kwargs):
        stalls[f"upload in {name}"] += 1

    writes_device = reads_device
    target = kwargs.get("device")
    if target is not None:
        writes_device = target.type == DEVICE.type
        if target.type != "meta":
            kwargs = kwargs | {"device": HOST}

    if not operator.is_view and (reads_device or writes_device):
        context.check()
    if writes_device and _launches_a_kernel(operator, name):
        operators[name] += 1

    result = HOST_EQUIVALENTS.get(operator, operator)(*stored(args), **stored(kwargs))
    if name.endswith("_") and isinstance(result, torch.Tensor):  # in place
        return args[0]
    if writes_device:
        return map_tensors(Remote, result)
    return result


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
        if function in (torch.tensor, torch.as_tensor) and kwargs.get("device") == DEVICE:
            return function(*args, **kwargs | {"device": None}).to(DEVICE)
        if function is torch.nn.functional.batch_norm and not args[0].numel():
            # For no rows, torch makes statistics that nothing reads: in float32 on a GPU, and here in float64.
            return args[0] * kwargs["weight"][0] + kwargs["bias"][0]
        result = function(*args, **kwargs)
        if function is torch.Tensor.backward:
            context.check()
        return result


@contextmanager
def unplugged():
    """Within `plugged_in`, a block that the device neither sees nor counts."""
    with torch.utils._python_dispatch._disable_current_modes(), torch._C.DisableTorchFunction():
        yield


@contextmanager
def plugged_in():
    """A block in which the device works. A Triton kernel's launcher runs as usual, and the kernel is interpreted."""
    launch = Kernel.__call__

    def interpreted(kernel, grid, *arguments, **constants):
        devices = {argument.device for argument in arguments if isinstance(argument, torch.Tensor)}
        if len(devices) > 1:
            raise RuntimeError(f"{kernel.name}: Expected all tensors to be on the same device")
        if devices == {DEVICE}:
            context.check()
            launches[kernel.name] += 1
        with unplugged():
            launch(kernel, grid, *stored(arguments), **constants)

    whole_recomputation = set_checkpoint_early_stop(False)  # stopping early raises within backward
    with Factories(), FromPython(), whole_recomputation, mock.patch.object(Kernel, "__call__", interpreted):
        yield
