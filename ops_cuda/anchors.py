"""Matches one class's anchors with labels, without storing an IoU for each pair.

An anchor is claimed if its IoU equals a label's best, and the two kernels work those out separately. So both round
every operation as IEEE 754 says, with no fused multiply-add and no approximate division. That gives torch's bits too.
The kernels pass a rectangle around as a tuple of its left, bottom, right and top.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from ops_cuda.launch import Kernel, block, blocks, program

_ANCHORS = 512  # of one row of the map, for one step or one program
_BACKGROUND = tl.constexpr(0)
_IGNORED = tl.constexpr(-1)
_LEAST_UNION = tl.constexpr(1e-6)  # square metres


def match_anchors(
    x_spans: Tensor, y_spans: Tensor, bounds: Tensor, classes: Tensor, label: int, matched: float, unmatched: float
) -> tuple[Tensor, Tensor]:
    """Each anchor's target class, and the label that overlaps it most.

    Reference: `pcdet.ops.reference.anchors.match_anchors`, which explains the arguments.
    """
    frames, boxes = classes.shape
    width, kinds, _ = x_spans.shape
    height = len(y_spans)
    inputs = (x_spans.contiguous(), y_spans.contiguous(), bounds.contiguous(), classes.contiguous())
    sizes = (label, height, width * kinds, kinds)

    best_ious = bounds.new_empty(frames, boxes)
    _best_for_labels((frames * boxes,), best_ious, *inputs, *sizes, _ANCHORS, enable_fp_fusion=False)

    labels = classes.new_empty(frames, height, width, kinds)
    rows = torch.empty_like(labels)
    grid = (frames * height, blocks(width * kinds, _ANCHORS))
    thresholds = (float(matched), float(unmatched))
    _match(grid, labels, rows, best_ious, *inputs, *sizes, boxes, *thresholds, _ANCHORS, enable_fp_fusion=False)
    return labels, rows


@Kernel
def _best_for_labels(
    best_ious: tl.tensor,  # out: [frames, boxes], written only for labels of the class
    x_spans: tl.tensor,  # [width, kinds, 2]
    y_spans: tl.tensor,  # [height, kinds, 2]
    bounds: tl.tensor,  # [frames, boxes, 4]
    classes: tl.tensor,  # [frames, boxes]
    label: tl.int64,
    height: tl.int64,
    row_length: tl.int64,  # width * kinds
    kinds: tl.int64,
    BLOCK: tl.constexpr,
) -> None:
    """One program finds a label's highest IoU with any anchor."""
    box = program(0)
    if tl.load(classes + box) == label:
        labelled = _load_label(bounds, box)
        best = tl.zeros((BLOCK,), tl.float32)
        for first in range(0, row_length, BLOCK):
            place = tl.arange(0, BLOCK).to(tl.int64) + first
            for y in range(height):
                anchors = _load_anchors(x_spans, y_spans, y, place, row_length, kinds)
                best = tl.maximum(best, _iou(anchors, labelled))
        tl.store(best_ious + box, tl.max(best))


@Kernel
def _match(
    labels: tl.tensor,  # out: [frames, height, row_length]
    rows: tl.tensor,  # out: likewise
    best_ious: tl.tensor,  # [frames, boxes], from `_best_for_labels`
    x_spans: tl.tensor,  # [width, kinds, 2]
    y_spans: tl.tensor,  # [height, kinds, 2]
    bounds: tl.tensor,  # [frames, boxes, 4]
    classes: tl.tensor,  # [frames, boxes]
    label: tl.int64,
    height: tl.int64,
    row_length: tl.int64,
    kinds: tl.int64,
    boxes: tl.int64,
    matched: float,
    unmatched: float,
    BLOCK: tl.constexpr,
) -> None:
    """One program takes `[BLOCK]` anchors of one row of a frame's map through that frame's labels."""
    frame = program(0) // height
    place = block(1, BLOCK)
    anchors = _load_anchors(x_spans, y_spans, program(0) % height, place, row_length, kinds)

    best_iou = tl.zeros((BLOCK,), tl.float32)
    best_row = tl.zeros((BLOCK,), tl.int64)
    is_claimed = best_iou > 0
    for row in range(boxes):
        box = frame * boxes + row
        if tl.load(classes + box) == label:
            iou = _iou(anchors, _load_label(bounds, box))
            is_claimed |= (iou > 0) & (iou == tl.load(best_ious + box))
            best_row = tl.where(iou > best_iou, row, best_row)
            best_iou = tl.maximum(best_iou, iou)

    otherwise = tl.where(best_iou < unmatched, _BACKGROUND, _IGNORED).to(tl.int64)
    target = tl.where(is_claimed | (best_iou >= matched), label, otherwise)
    anchor = program(0) * row_length + place
    tl.store(labels + anchor, target, mask=place < row_length)
    tl.store(rows + anchor, best_row, mask=place < row_length)


@triton.jit
def _load_anchors(
    x_spans: tl.tensor, y_spans: tl.tensor, y: tl.tensor, place: tl.tensor, row_length: tl.tensor, kinds: tl.tensor
) -> tl.tuple:
    """The anchors at some places of row `y`. One past the row's end has no width."""
    x_span = x_spans + place * 2
    y_span = y_spans + (y * kinds + place % kinds) * 2
    left = tl.load(x_span, mask=place < row_length, other=0)
    right = tl.load(x_span + 1, mask=place < row_length, other=0)
    return left, tl.load(y_span), right, tl.load(y_span + 1)


@triton.jit
def _load_label(bounds: tl.tensor, box: tl.tensor) -> tl.tuple:
    first = bounds + box * 4
    return tl.load(first), tl.load(first + 1), tl.load(first + 2), tl.load(first + 3)


@triton.jit
def _iou(a: tl.tuple, b: tl.tuple) -> tl.tensor:
    a_left, a_bottom, a_right, a_top = a
    b_left, b_bottom, b_right, b_top = b
    width = tl.maximum(tl.minimum(a_right, b_right) - tl.maximum(a_left, b_left), 0.0)
    height = tl.maximum(tl.minimum(a_top, b_top) - tl.maximum(a_bottom, b_bottom), 0.0)
    intersection = width * height
    areas = (a_right - a_left) * (a_top - a_bottom) + (b_right - b_left) * (b_top - b_bottom)
    return tl.div_rn(intersection, tl.maximum(areas - intersection, _LEAST_UNION))
