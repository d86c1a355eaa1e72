"""The GPU kernels' checks, on any device. They need only torch, triton and numpy, so pytest is not used here.

python -m harness.kernel_checks cuda
"""

import gc
import itertools
import math
import random
import sys
import traceback
import weakref
from contextlib import contextmanager
from unittest import mock

import torch

import ops_cuda
from harness import dense
from ops_cuda import tiles
from ops_cuda.convolution import row_order
from pcdet import sparse
from pcdet.ops import boxes_iou_bev, reference, use_backend
from pcdet.ops.backend import backend_for
from pcdet.ops.probes import compare_with_reference, make_arguments, moved
from pcdet.ops.window import Window

AWKWARD_ROWS = 0, 1, 129, 700


def same_as_reference(operator, arguments, device):
    problem = compare_with_reference(operator, getattr(ops_cuda, operator), arguments, device)
    assert problem is None, f"{operator} on {[getattr(value, 'shape', value) for value in arguments]}: {problem}"


def dtypes(device):
    """The interpreter's bfloat16 is wrong, so that type is only compiled where there is no GPU."""
    return [torch.float32, torch.float16, *[torch.bfloat16] * (device.type == "cuda")]


@contextmanager
def tf32(allowed):
    before, torch.backends.cuda.matmul.allow_tf32 = torch.backends.cuda.matmul.allow_tf32, allowed
    try:
        yield
    finally:
        torch.backends.cuda.matmul.allow_tf32 = before


@contextmanager
def kernels_only(device):
    """A fallback would make any comparison pass."""
    with use_backend("cuda"), tf32(False):
        backend = backend_for(torch.empty(0, device=device))
        with mock.patch.object(backend, "fallback", None):
            yield


def check_products(device):
    for operator, dtype in itertools.product(("convolve", "weight_gradient"), dtypes(device)):
        for channels, rows in itertools.product(((5, 96), (96, 5)), AWKWARD_ROWS):
            same_as_reference(operator, make_arguments(operator, (dtype, 3, *channels), rows), device)


def check_every_tile(device):
    for operator, channels in itertools.product(("convolve", "weight_gradient"), (16, 32, 64, 130)):
        for allowed in (False, True):
            with tf32(allowed):
                same_as_reference(operator, make_arguments(operator, (torch.float32, 3, channels, channels)), device)
    with mock.patch.object(tiles, "capability", return_value=(7, 5)):
        same_as_reference("convolve", make_arguments("convolve", (torch.float16, 3, 64, 64)), device)


def check_long_chunks_and_dead_taps(device):
    features, gradient, table = make_arguments("weight_gradient", (torch.float32, 3, 5, 96), 1700)
    table[:, 1], table[200:900] = -1, -1
    with mock.patch("ops_cuda.convolution._PROGRAMS", 12):
        same_as_reference("weight_gradient", (features, gradient, table), device)
    same_as_reference("convolve", (features, torch.randn(3, 5, 96), table), device)
    same_as_reference("convolve", (features[:0], torch.randn(3, 5, 96), table[200:900]), device)


def check_rows_with_the_same_taps_come_together(device):
    table = torch.tensor([[0, -1, 1], [-1, 0, -1], [1, -1, 0], [-1, 1, -1], [2, -1, -1]], dtype=torch.int32).to(device)
    assert row_order(table).tolist() == [4, 1, 3, 0, 2]
    kept = weakref.ref(row_order(table))
    assert kept() is row_order(table)
    del table
    gc.collect()
    assert kept() is None
    same_as_reference(
        "convolve", make_arguments("convolve", (torch.float32, 75, 5, 5), 40), device
    )  # more taps than bits


def check_sums_are_kept_in_float32(device):
    """In float16, 2048 + 1 is 2048."""
    features = torch.tensor([[2048.0], [1.0]], dtype=torch.float16, device=device)
    table = torch.tensor([[0, *[1] * 8]], dtype=torch.int32, device=device)
    assert ops_cuda.convolve(features, features.new_ones(9, 1, 1), table).item() == 2056


def check_the_same_bits_on_every_run(device):
    rows = 50_000 if device.type == "cuda" else 600
    for operator in ("convolve", "weight_gradient"):
        arguments = moved(make_arguments(operator, (torch.float32, 3, 5, 96), rows), device)
        assert torch.equal(*(getattr(ops_cuda, operator)(*arguments) for _ in range(2)))


def check_pooling(device):
    for operator, dtype, rows in itertools.product(("max_pool", "max_pool_gradient"), dtypes(device), AWKWARD_ROWS[:3]):
        same_as_reference(operator, make_arguments(operator, (dtype, 3, 37), rows), device)
    features, table = torch.tensor([[1, math.nan, 0], [1, 5, math.nan]]), torch.tensor([[-1, 0, 1]], dtype=torch.int32)
    maxima, winners = ops_cuda.max_pool(features.to(device), table.to(device))
    assert (maxima.isnan().tolist(), winners.tolist()) == ([[False, True, True]], [[1, 1, 2]])


def random_window(rng):
    return Window(*(tuple(rng.randint(*span) for _ in range(3)) for span in ((1, 4), (1, 3), (0, 2), (1, 2))))


def check_tables(device):
    rng = random.Random(0)
    for rows in 2 * AWKWARD_ROWS:
        window = random_window(rng)
        same_as_reference("output_keys", make_arguments("output_keys", (window,), rows), device)
        same_as_reference("neighbour_table", make_arguments("neighbour_table", (window,), rows), device)
        same_as_reference("transpose_table", make_arguments("transpose_table", (3,), rows), device)
    keys, *others = make_arguments("neighbour_table", (window,))
    same_as_reference("neighbour_table", (keys[:0], *others), device)


def check_boxes(device):
    for operator, rows in itertools.product(("intersection_area", "nms_sorted", "points_in_boxes"), (0, 1, 32, 300)):
        same_as_reference(operator, make_arguments(operator, (), rows), device)
    boxes, _ = make_arguments("nms_sorted", (), 300)
    boxes[:, :2] *= 8  # far apart, so that late boxes survive too
    same_as_reference("nms_sorted", (boxes, 0.01), device)
    with kernels_only(device):
        own = boxes.to(device)
        assert (boxes_iou_bev(own, own, aligned=True) > 0.9999).all()
        apart = reference.intersection_area(*torch.broadcast_tensors(boxes[:9, None], boxes)) == 0
        assert torch.equal(boxes_iou_bev(own[:9], own).cpu() == 0, apart)
        for column in (0, 3, 6):
            broken = own[:1].index_fill(1, torch.tensor([column], device=device), math.nan)
            assert boxes_iou_bev(broken, own[:1]).item() == boxes_iou_bev(own[:1], broken).item() == 0


def check_voxels(device):
    for rows in AWKWARD_ROWS:
        points, *others = make_arguments("voxelize", (5, 3), rows)
        points[3::17, 0], points[5::19, 4], points[7::23, 2] = math.nan, math.inf, -math.inf
        same_as_reference("voxelize", (points, *others), device)
        same_as_reference("voxelize", (points, *others[:-1], 1000), device)


def check_layers_against_dense_float64(device):
    rng = random.Random(1)
    for axes, rows in ((3, 200), (2, 60), (2, 1), (2, 0)):
        kernel, stride, padding, dilation = (values[-axes:] for values in random_window(rng))
        kernel, shape = (*kernel[:-1], 3), [9] * axes
        with kernels_only(device):
            x = dense.random_tensor(shape, 5, rows, device=device)
            same = getattr(sparse, f"SubMConv{axes}d")(5, 18, kernel, dilation=dilation)
            down = getattr(sparse, f"SparseConv{axes}d")(5, 18, kernel, stride, padding, dilation, indice_key="down")
            up = getattr(sparse, f"SparseInverseConv{axes}d")(18, 5, kernel, "down")
            for layer in (same, down):
                y = layer.to(device)(x)
                dense.check_layer(layer, x, y, lambda v, w, layer=layer: dense.convolve(layer, v, w.movedim(-1, 1)))
            active = dense.scatter(torch.ones(rows, 1, device=device), x)
            reached = dense.convolve(down, active, active.new_ones(1, 1, *kernel))
            assert y.indices.tolist() == (reached[:, 0] > 0.5).nonzero().tolist()
            y = y.replace_feature(y.features.detach().clone().requires_grad_())
            dense.check_layer(
                up.to(device), y, up(y), lambda v, w, down=down, shape=shape: dense.transposed(down, v, w, shape)
            )


def check_duplicates(device):
    indices = torch.stack([torch.randint(size, (90,)) for size in (2, 5, 6)], 1)
    features, results = torch.randn(90, 5), []
    model = sparse.SparseSequential(
        sparse.SubMConv2d(5, 18, 3),
        sparse.SparseMaxPool2d(3, 2, 1, indice_key="down"),
        sparse.SparseInverseConv2d(18, 5, 3, "down"),
    )
    for place, backend in ((torch.device("cpu"), use_backend("torch")), (device, kernels_only(device))):
        with backend:
            x = features.to(place).clone().requires_grad_()
            y = model.to(place)(sparse.SparseConvTensor(x, indices.to(place), [5, 6], 2)).features
            results.append(
                [tensor.cpu() for tensor in (y, *torch.autograd.grad(y.square().sum(), [x, *model.parameters()]))]
            )
    for expected, got in zip(*results, strict=True):
        dense.assert_close(got, expected)


def check_offsets_past_2_to_the_31(device):
    """Only the last row of 4.3 GB is touched."""
    rows = 2**31 // 96 + 2
    features = torch.empty(rows, 96, dtype=torch.float16, device=device)
    features[-1] = torch.arange(96, device=device)
    table = torch.tensor([[rows - 1, -1, -1]], dtype=torch.int32, device=device)
    assert ops_cuda.convolve(features, features.new_ones(3, 96, 5), table).tolist() == [[4560] * 5]
    assert torch.equal(ops_cuda.weight_gradient(features, features.new_ones(1, 5), table)[0, :, 0], features[-1])
    assert torch.equal(ops_cuda.max_pool(features, table)[0][0], features[-1])


def check_sampling_queries_and_grouping(device):
    cases = [
        ("farthest_points", ()),
        *((query, (slots,)) for query in ("ball_query", "voxel_query") for slots in (1, 16)),
    ]
    cases += [(name, (dtype, 5)) for name in ("gather_rows", "sum_rows") for dtype in dtypes(device)]
    for (operator, variant), rows in itertools.product(cases, (0, 1, 300)):
        same_as_reference(operator, make_arguments(operator, variant, rows), device)
    same_as_reference("farthest_points", make_arguments("farthest_points", (), 4000), device)  # more than one block
    same_as_reference("sum_rows", make_arguments("sum_rows", (torch.float32, 96), 50), device)


def check_the_tensors_own_device_and_stream(device):
    """Work that a stream has queued must be complete before the kernel reads it."""
    last = torch.device("cuda", torch.cuda.device_count() - 1)
    features, weight, table = moved(make_arguments("convolve", (torch.float32, 3, 5, 96)), last)
    expected, late = ops_cuda.convolve(features, weight, table).cpu(), torch.zeros_like(features)
    torch.cuda.synchronize(last)
    with torch.cuda.stream(torch.cuda.Stream(last)):
        torch.cuda._sleep(50_000_000)
        assert torch.equal(ops_cuda.convolve(late.copy_(features), weight, table).cpu(), expected)


CHECKS = {name.removeprefix("check_"): value for name, value in globals().copy().items() if name.startswith("check_")}
GPU_ONLY = "the_tensors_own_device_and_stream"


def main(device):
    failures = 0
    for name, check in CHECKS.items():
        if name == GPU_ONLY and device.type != "cuda":
            print(f"skip {name}: it needs a GPU")
            continue
        torch.manual_seed(0)
        try:
            check(device)
            print(f"ok   {name}", flush=True)
        except Exception:
            failures += 1
            print(f"FAIL {name}\n{traceback.format_exc()}", flush=True)
    return int(failures > 0)


if __name__ == "__main__":
    sys.exit(main(torch.device(sys.argv[1])))
