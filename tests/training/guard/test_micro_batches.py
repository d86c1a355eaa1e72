"""How batches are cut, and what is learned about the sizes that fit."""

import math

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from pcdet.training import GuardSettings
from pcdet.training.guard.micro_batches import MicroBatchPlan
from pcdet.training.guard.voxel_budget import LIFETIME, VoxelBudget


@given(st.lists(st.integers(0, 50), max_size=9), st.none() | st.integers(1, 120), st.none() | st.integers(1, 4))
def test_micro_batches_hold_every_frame_once_within_the_limits(sizes, max_voxels, max_frames):
    plan = MicroBatchPlan(sizes, GuardSettings(voxel_budget=max_voxels, frames_per_pass=max_frames), VoxelBudget())
    frames = [frame for micro_batch in plan.micro_batches for frame in micro_batch.frames]
    assert sorted(frames) == np.flatnonzero(sizes).tolist()
    for micro_batch in plan.micro_batches:
        assert len(micro_batch.frames) <= (max_frames or 9)
        assert len(micro_batch.frames) == 1 or plan.voxels(micro_batch) <= (max_voxels or 450)


def test_a_limit_is_forgotten_in_the_end():
    budget = VoxelBudget().after_step(500, needed_split=1000, needed_recompute=math.inf)
    for _ in range(LIFETIME + 1):
        assert budget.split_above == 900
        budget = budget.after_step(800, math.inf, math.inf)
    assert budget == VoxelBudget(proven=800)
