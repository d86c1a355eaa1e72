"""Finds equal rows. On the CPU, the 2D backbone uses it to compute each distinct window of its map only once."""

from torch import Tensor

from pcdet.ops.declaration import Implementation, Operator
from pcdet.ops.probe import Arguments, Probe, ProbeInputs
from pcdet.ops.reference import distinct as reference


def distinct_rows(rows: Tensor) -> tuple[Tensor, Tensor]:
    """Of int32 `[N, K]`: the distinct rows in the order of their first appearance, and each row's number among them."""
    return DISTINCT_ROWS(rows)


def _probe_distinct_rows(inputs: ProbeInputs) -> Arguments:
    return (inputs.integers(-1, 2, inputs.rows, 4).int(),)


DISTINCT_ROWS = Operator(
    reference.distinct_rows,
    {"cpu": Implementation("pcdet.ops.cpu.distinct", self_check=False)},
    Probe(_probe_distinct_rows),
)
