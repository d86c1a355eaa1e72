"""The GPU kernels' checks, on any device. They need only torch, triton and numpy, so pytest is not used here.

    python -m harness.kernel_checks cuda [SHARE SHARES]

Every function named `check_...` is one. The first covers whatever operators are declared; the others go after what
can go wrong in one kernel.
"""

import gc
import itertools
import math
import random
import sys
import traceback
import weakref
from contextlib import contextmanager
from functools import partial
from unittest import mock

import torch

from harness import dense
from ops_cuda import tiles
from ops_cuda.convolution import convolve, weight_gradient
from ops_cuda.pooling import max_pool
from ops_cuda.work_lists import pairs_of, visits_of
from pcdet import sparse
from pcdet.ops import Operator, boxes_iou_bev, declared_operators, use_backend
from pcdet.ops.anchors import MATCH_ANCHORS
from pcdet.ops.backend import load_backend
from pcdet.ops.boxes import INTERSECTION_AREA, NMS_SORTED, POINTS_IN_BOXES
from pcdet.ops.convolution import CONVOLVE, CONVOLVE_AND_NORMALISE, WEIGHT_GRADIENT
from pcdet.ops.neighbours import BALL_QUERY, FARTHEST_POINTS, GATHER_ROWS, SUM_ROWS, VOXEL_QUERY
from pcdet.ops.pooling import MAX_POOL, MAX_POOL_GRADIENT
from pcdet.ops.probe import PROBE_ROWS, arguments_to
from pcdet.ops.reference.boxes import intersection_area
from pcdet.ops.regions import BOX_QUERY, FIRST_IN_CELLS, THREE_NEAREST
from pcdet.ops.splatting import SPLAT, SPLAT_GRADIENT
from pcdet.ops.tables import NEIGHBOUR_TABLE, OUTPUT_KEYS, TRANSPOSE_TABLE
from pcdet.ops.voxels import VOXELIZE
from pcdet.ops.window import Window

AWKWARD_ROWS = 0, 1, 129, 700
PRODUCTS = CONVOLVE, WEIGHT_GRADIENT


def assert_agrees(operator, arguments, device):
    """The GPU kernel gives what the reference does."""
    problem = operator.compare("cuda", arguments, device)
    shapes = [getattr(value, "shape", value) for value in arguments]
    assert problem is None, f"{operator.name} on {shapes}: {problem}"


def assert_agrees_on_probe(operator, variant, device, rows=PROBE_ROWS):
    assert_agrees(operator, operator.probe.arguments(variant, rows), device)


def dtypes(device):
    """The interpreter's bfloat16 is wrong, so that type is only compiled where there is no GPU."""
    if device.type == "cuda":
        return [torch.float32, torch.float16, torch.bfloat16]
    return [torch.float32, torch.float16]


@contextmanager
def tf32(allowed):
    before = torch.backends.cudnn.allow_tf32
    torch.backends.cudnn.allow_tf32 = allowed
    try:
        yield
    finally:
        torch.backends.cudnn.allow_tf32 = before


@contextmanager
def kernels_only():
    """Runs the block on the GPU kernels, and fails on a fallback, which would make any comparison pass."""
    choose_backend = Operator._choose_backend

    def without_fallback(operator, arguments):
        backend = choose_backend(operator, arguments)
        assert backend == "cuda", f"{operator.name} fell back to the {backend} backend"
        return backend

    with use_backend("cuda"), tf32(False), mock.patch.object(Operator, "_choose_backend", without_fallback):
        yield


def forget_self_checks():
    """As in a new process, no backend has been loaded, and no kernel has passed or failed."""
    load_backend.cache_clear()
    for operator in declared_operators().values():
        operator._passed_checks.clear()
        operator._failed_checks.clear()


def check_every_declared_kernel(device):
    with_kernel = [operator for operator in declared_operators().values() if "cuda" in operator.implementations]
    for operator, rows in itertools.product(with_kernel, (0, 33)):
        assert_agrees_on_probe(operator, operator.probe.usual_variants[0], device, rows)


def check_products(device):
    cases = itertools.product(PRODUCTS, dtypes(device), ((5, 96), (96, 5)), AWKWARD_ROWS)
    for operator, dtype, channels, rows in cases:
        assert_agrees_on_probe(operator, (dtype, 3, *channels), device, rows)


def check_every_tile(device):
    for operator, channels, allowed in itertools.product(PRODUCTS, (16, 32, 64, 130), (False, True)):
        with tf32(allowed):
            assert_agrees_on_probe(operator, (torch.float32, 3, channels, channels), device)
    with mock.patch.object(tiles, "capability", return_value=(7, 5)):
        assert_agrees_on_probe(CONVOLVE, (torch.float16, 3, 64, 64), device)


def check_long_splits_and_dead_taps(device):
    features, gradient, table = WEIGHT_GRADIENT.probe.arguments((torch.float32, 3, 5, 96), 1700)
    table[:, 1] = -1
    table[200:900] = -1
    with mock.patch("ops_cuda.convolution._PROGRAMS", 12):
        assert_agrees(WEIGHT_GRADIENT, (features, gradient, table), device)
    assert_agrees(CONVOLVE, (features, torch.randn(3, 5, 96), table), device)
    assert_agrees(CONVOLVE, (features[:0], torch.randn(3, 5, 96), table[200:900]), device)
    assert_agrees(WEIGHT_GRADIENT, (features[:0], gradient[200:900], table[200:900]), device)


def check_rows_with_the_same_taps_come_together(device):
    table = torch.tensor([[0, -1, 1], [-1, 0, -1], [1, -1, 0], [-1, 1, -1], [2, -1, -1]], dtype=torch.int32).to(device)
    assert visits_of(table, 16).order.tolist() == [4, 1, 3, 0, 2]

    kept = [weakref.ref(visits_of(table, 16).input_rows), weakref.ref(pairs_of(table).input_rows)]
    assert kept[0]() is visits_of(table, 16).input_rows
    assert kept[1]() is pairs_of(table).input_rows
    del table
    gc.collect()
    assert [reference() for reference in kept] == [None, None]

    more_taps_than_bits = 75
    assert_agrees_on_probe(CONVOLVE, (torch.float32, more_taps_than_bits, 5, 5), device, 40)


def check_the_lists_have_all_work_and_no_other(device):
    """Against plain indexing, with more taps than are listed at once, and more rows than one block has."""
    table = torch.randint(1000, (600, 35), dtype=torch.int32)
    table[torch.rand(table.shape) < 0.97] = -1
    table[:40] = -1
    table[:, 3] = -1
    on_device = table.to(device)

    order, counts, taps, input_rows = (values.cpu() for values in visits_of(on_device, 16))
    assert sorted(order.tolist()) == list(range(600))
    for tile, rows in enumerate(table[order].split(16)):
        live_taps = (rows >= 0).any(0).nonzero()[:, 0]
        assert taps[tile, : counts[tile]].tolist() == live_taps.tolist()
        assert torch.equal(input_rows[tile, : counts[tile], : len(rows)], rows[:, live_taps].T)

    counts, input_rows, output_rows = (values.cpu() for values in pairs_of(on_device))
    for tap, column in enumerate(table.T):
        assert output_rows[tap, : counts[tap]].tolist() == (column >= 0).nonzero()[:, 0].tolist()
        assert torch.equal(input_rows[tap, : counts[tap]], column[column >= 0])


def check_a_folded_norm(device):
    for dtype, has_bias, relu in itertools.product(dtypes(device), (False, True), (False, True)):
        assert_agrees_on_probe(CONVOLVE_AND_NORMALISE, (dtype, 3, 5, 96, has_bias, relu), device, 70)
    features, *others = arguments_to(
        device, CONVOLVE_AND_NORMALISE.probe.arguments((torch.float32, 3, 5, 5, True, True))
    )
    assert CONVOLVE_AND_NORMALISE.kernel("cuda")(features * math.nan, *others).isnan().any()


def check_sums_are_kept_in_float32(device):
    """In float16, 2048 + 1 is 2048."""
    features = torch.tensor([[2048.0], [1.0]], dtype=torch.float16, device=device)
    table = torch.tensor([[0, *[1] * 8]], dtype=torch.int32, device=device)
    assert convolve(features, features.new_ones(9, 1, 1), table).item() == 2056


def check_the_same_bits_on_every_run(device):
    rows = 50_000 if device.type == "cuda" else 600
    for operator, dtype, channels in itertools.product(PRODUCTS, dtypes(device), ((5, 96), (64, 64))):
        *operands, table = arguments_to(device, operator.probe.arguments((dtype, 3, *channels), rows))
        kernel = operator.kernel("cuda")
        assert torch.equal(kernel(*operands, table), kernel(*operands, table.clone()))  # the copy gets new lists


def check_pooling(device):
    for operator, dtype, rows in itertools.product((MAX_POOL, MAX_POOL_GRADIENT), dtypes(device), AWKWARD_ROWS[:3]):
        assert_agrees_on_probe(operator, (dtype, 3, 37), device, rows)
    features = torch.tensor([[1, math.nan, 0], [1, 5, math.nan]])
    table = torch.tensor([[-1, 0, 1]], dtype=torch.int32)
    maxima, winners = max_pool(features.to(device), table.to(device))
    assert maxima.isnan().tolist() == [[False, True, True]]
    assert winners.tolist() == [[1, 1, 2]]


def random_window(rng):
    def per_axis(low, high):
        return tuple(rng.randint(low, high) for _ in range(3))

    return Window(kernel=per_axis(1, 4), stride=per_axis(1, 3), padding=per_axis(0, 2), dilation=per_axis(1, 2))


def check_tables(device):
    rng = random.Random(0)
    for rows in 2 * AWKWARD_ROWS:
        window = random_window(rng)
        assert_agrees_on_probe(OUTPUT_KEYS, (window,), device, rows)
        assert_agrees_on_probe(NEIGHBOUR_TABLE, (window,), device, rows)
        assert_agrees_on_probe(TRANSPOSE_TABLE, (3,), device, rows)
    keys, *others = NEIGHBOUR_TABLE.probe.arguments((window,))
    assert_agrees(NEIGHBOUR_TABLE, (keys[:0], *others), device)


def check_boxes(device):
    for operator, rows in itertools.product((INTERSECTION_AREA, NMS_SORTED, POINTS_IN_BOXES), (0, 1, 32, 300)):
        assert_agrees_on_probe(operator, (), device, rows)
    groups, counts, _ = NMS_SORTED.probe.arguments(rows=300)
    groups[..., :2] *= 8  # far apart, so that late boxes survive too
    assert_agrees(NMS_SORTED, (groups, counts, 0.01), device)

    boxes = groups[0]
    are_apart = intersection_area(*torch.broadcast_tensors(boxes[:9, None], boxes)) == 0
    boxes = boxes.to(device)
    with kernels_only():
        assert (boxes_iou_bev(boxes, boxes, aligned=True) > 0.9999).all()
        assert torch.equal(boxes_iou_bev(boxes[:9], boxes).cpu() == 0, are_apart)
        for column in (0, 3, 6):
            broken = boxes[:1].index_fill(1, torch.tensor([column], device=device), math.nan)
            assert boxes_iou_bev(broken, boxes[:1]).item() == 0
            assert boxes_iou_bev(boxes[:1], broken).item() == 0


def check_voxels(device):
    for rows in AWKWARD_ROWS:
        points, *others, max_voxels = VOXELIZE.probe.arguments((5, 3), rows)
        points[3::17, 0] = math.nan
        points[5::19, 4] = math.inf
        points[7::23, 2] = -math.inf
        assert_agrees(VOXELIZE, (points, *others, max_voxels), device)
        assert_agrees(VOXELIZE, (points, *others, 1000), device)


def check_layers_against_dense_float64(device):
    rng = random.Random(1)
    for axes, rows in ((3, 200), (2, 60), (2, 1), (2, 0)):
        with kernels_only():
            _compare_layers_with_dense(random_window(rng), axes, rows, device)


def _compare_layers_with_dense(window, axes, rows, device):
    kernel, stride, padding, dilation = (values[-axes:] for values in window)
    kernel = (*kernel[:-1], 3)
    shape = [9] * axes
    x = dense.random_tensor(shape, 5, rows, device=device)
    same = getattr(sparse, f"SubMConv{axes}d")(5, 18, kernel, dilation=dilation)
    down = getattr(sparse, f"SparseConv{axes}d")(5, 18, kernel, stride, padding, dilation, indice_key="down")
    up = getattr(sparse, f"SparseInverseConv{axes}d")(18, 5, kernel, "down")

    def dense_convolution(layer, values, weight):
        return dense.convolve(layer, values, weight.movedim(-1, 1))

    for layer in (same, down):
        y = layer.to(device)(x)
        dense.check_layer(layer, x, y, partial(dense_convolution, layer))

    active = dense.scatter(torch.ones(rows, 1, device=device), x)
    reached = dense.convolve(down, active, active.new_ones(1, 1, *kernel))
    assert y.indices.tolist() == (reached[:, 0] > 0.5).nonzero().tolist()

    y = y.replace_feature(y.features.detach().clone().requires_grad_())
    dense.check_layer(up.to(device), y, up(y), lambda values, weight: dense.transposed(down, values, weight, shape))


def check_duplicates(device):
    indices = torch.stack([torch.randint(size, (90,)) for size in (2, 5, 6)], 1)
    features = torch.randn(90, 5)
    model = sparse.SparseSequential(
        sparse.SubMConv2d(5, 18, 3),
        sparse.SparseMaxPool2d(3, 2, 1, indice_key="down"),
        sparse.SparseInverseConv2d(18, 5, 3, "down"),
    )

    def output_and_gradients(place):
        x = features.to(place).clone().requires_grad_()
        y = model.to(place)(sparse.SparseConvTensor(x, indices.to(place), [5, 6], 2)).features
        gradients = torch.autograd.grad(y.square().sum(), [x, *model.parameters()])
        return [tensor.cpu() for tensor in (y, *gradients)]

    with use_backend("torch"):
        expected = output_and_gradients(torch.device("cpu"))
    with kernels_only():
        results = output_and_gradients(device)
    for result, wanted in zip(results, expected, strict=True):
        dense.assert_close(result, wanted)


def check_offsets_past_2_to_the_31(device):
    """Only the last row of 4.3 GB is touched."""
    rows = 2**31 // 96 + 2
    features = torch.empty(rows, 96, dtype=torch.float16, device=device)
    features[-1] = torch.arange(96, device=device)
    table = torch.tensor([[rows - 1, -1, -1]], dtype=torch.int32, device=device)
    assert convolve(features, features.new_ones(3, 96, 5), table).tolist() == [[4560] * 5]
    assert torch.equal(weight_gradient(features, features.new_ones(1, 5), table)[0, :, 0], features[-1])
    assert torch.equal(max_pool(features, table)[0][0], features[-1])


def check_sampling_queries_and_grouping(device):
    for rows in (0, 1, 300):
        assert_agrees_on_probe(FARTHEST_POINTS, (False,), device, rows)
        for query, slots in itertools.product((BALL_QUERY, VOXEL_QUERY), (1, 16)):
            assert_agrees_on_probe(query, (slots,), device, rows)
        for operator, dtype in itertools.product((GATHER_ROWS, SUM_ROWS), dtypes(device)):
            assert_agrees_on_probe(operator, (dtype, 5), device, rows)
    for lowest_row_wins in (False, True):
        assert_agrees_on_probe(FARTHEST_POINTS, (lowest_row_wins,), device, 4000)  # more than one block
    assert_agrees_on_probe(SUM_ROWS, (torch.float32, 96), device, 50)


def check_splatting(device):
    """With more channels than one program sums, and with more entries in a cell than one step takes."""
    for operator, variant, rows in itertools.product((SPLAT, SPLAT_GRADIENT), ((1, 1), (35, 3)), (0, 1, 70)):
        assert_agrees_on_probe(operator, variant, device, rows)


def check_a_ball_query_at_any_place_and_scale(device):
    """Around the origin, across the grid's edges and beyond them, and with points that are not finite."""
    for shift, radius in ((-1, 0.3), (-4095 * 1.01, 0.5), (4094 * 1.01, 0.5), (1e5, 0.5), (0, 50), (0, 1e-9)):
        points, starts, centres, _, slots = BALL_QUERY.probe.arguments((5,), 90)
        points[::13, 0] = math.nan
        points[::17, 1] = math.inf
        centres[:, 0, 2] = math.nan
        centres[:, 1] = points[-1]
        whole_metres = round(shift)  # which keeps the lattice exact
        assert_agrees(BALL_QUERY, (points + whole_metres, starts, centres + whole_metres, radius, slots), device)


def check_regions(device):
    """Over several tiles, with hidden points, and off the lattice, where only the same rounding finds the same rows."""
    for operator, rows in itertools.product((BOX_QUERY, FIRST_IN_CELLS, THREE_NEAREST), (1, 450)):
        points, *others = operator.probe.arguments(operator.probe.usual_variants[0], rows)
        points[1::13] = math.inf
        points[2::17, 1] = math.nan
        assert_agrees(operator, (points, *others), device)
        assert_agrees(operator, (points * 1.07, *others), device)


def check_anchors(device):
    """Off the lattice too, where only the same rounding finds the same best anchors."""
    for rows in (0, 1, 200):
        x_spans, y_spans, bounds, *others = MATCH_ANCHORS.probe.arguments(rows=rows)
        assert_agrees(MATCH_ANCHORS, (x_spans, y_spans, bounds, *others), device)
        assert_agrees(MATCH_ANCHORS, (x_spans * 1.07, y_spans * 0.93, bounds * 1.01, *others), device)


def check_the_tensors_own_device_and_stream(device):
    """Work that a stream has queued must be complete before the kernel reads it."""
    last_gpu = torch.device("cuda", torch.cuda.device_count() - 1)
    features, weight, table = arguments_to(last_gpu, CONVOLVE.probe.arguments((torch.float32, 3, 5, 96)))
    expected = convolve(features, weight, table).cpu()
    filled_late = torch.zeros_like(features)
    torch.cuda.synchronize(last_gpu)
    with torch.cuda.stream(torch.cuda.Stream(last_gpu)):
        torch.cuda._sleep(50_000_000)
        filled_late.copy_(features)
        assert torch.equal(convolve(filled_late, weight, table).cpu(), expected)


CHECKS = {name.removeprefix("check_"): value for name, value in globals().copy().items() if name.startswith("check_")}
GPU_ONLY = "the_tensors_own_device_and_stream"


def main(device, share=0, shares=1):
    """Runs every check, or one of several shares of them, and returns the exit status."""
    failures = 0
    for name, check in list(CHECKS.items())[share::shares]:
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
    sys.exit(main(torch.device(sys.argv[1]), *map(int, sys.argv[2:])))
