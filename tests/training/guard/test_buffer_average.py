"""Buffers are averaged over the ranks in a few operations, however many there are."""

import copy
from types import SimpleNamespace

import torch
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

from pcdet.training import GuardedStep
from pcdet.training.guard.buffer_average import BufferAverage
from pcdet.training.guard.reduction import GradientReducer
from pcdet.training.guard.snapshot import BufferSnapshot
from pcdet.training.guard.status import RankStatus


def test_each_rank_gets_the_mean_weighted_by_frames():
    start = nn.Sequential(nn.BatchNorm1d(3), nn.Linear(3, 5), nn.BatchNorm1d(5))
    start[0].num_batches_tracked += 2**30  # float32 could not count on from here
    start.register_buffer("matrix", torch.randn(2, 3).double().T)
    ranks = []
    for frames, micro_batches in ((1, 1), (3, 2)):
        model = copy.deepcopy(start)
        snapshot = BufferSnapshot(model)
        for _ in range(micro_batches):
            model(torch.randn(8, 3))
        model.matrix += torch.randn(3, 2)
        average = BufferAverage(snapshot, list(range(len(snapshot.saved))))
        section = torch.empty(average.size)
        average.write_changes(section, frames)
        ranks.append(SimpleNamespace(model=model, average=average, section=section))

    first, second = (dict(rank.model.named_buffers()) for rank in ranks)
    expected = {name: (first[name].double() + 3 * second[name].double()) / 4 for name in first}
    for rank in ranks:
        rank.average.apply(ranks[0].section + ranks[1].section, frames=4)
        for name, buffer in rank.model.named_buffers():
            if buffer.is_floating_point():
                torch.testing.assert_close(buffer.double(), expected[name], atol=1e-6, rtol=1e-6)
            else:
                assert buffer.item() == round(expected[name].item())


class Launches(TorchDispatchMode):
    count = 0

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        self.count += not operator.is_view
        return operator(*args, **(kwargs or {}))


def launches_of_a_reduction(world_size):
    model = nn.Sequential(*[nn.BatchNorm1d(4) for _ in range(100)])
    step = GuardedStep(model, torch.optim.SGD(model.parameters()))
    ranks = SimpleNamespace(rank=0, is_main=True, world_size=world_size, all_reduce=lambda flat: flat.mul_(1))
    reducer = GradientReducer(list(model.parameters()), step._snapshot.buffers, step._spikes, ranks)
    with Launches() as launches:
        reducer.reduce(RankStatus(*[1] * len(RankStatus._fields)), 1, 1, 0)
        reducer.average_buffers(2)
    return launches.count


def test_several_ranks_cost_under_twenty_more_operations():
    assert 0 < launches_of_a_reduction(2) - launches_of_a_reduction(1) < 20
