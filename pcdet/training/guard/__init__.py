"""The guarded step. Begin with `step.py`, which calls the rest.

- `micro_batches.py` cuts a batch into micro-batches, within the limits that `voxel_budget.py` learns.
- `runner.py` runs forward and backward on one of them, with `recompute.py` if memory is short.
- `recovery.py` runs them all, and tries something smaller when one fails.
- `snapshot.py` undoes a failed attempt.
- `reduction.py` sums the gradients over the ranks, and tells each rank the `status.py` of all.
- `spikes.py`, `skips.py` and `divergence.py` judge a step, the recent steps, and the run.
"""
