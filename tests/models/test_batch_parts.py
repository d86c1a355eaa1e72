"""Splitting a batch. The oracle is the batch of the chosen frames alone."""

from collections import namedtuple

import numpy as np
import pytest
import torch
from easydict import EasyDict
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

from pcdet.datasets import Scene, collate
from pcdet.errors import ConfigError
from pcdet.models import batch_to_device
from pcdet.models.batch_parts import select_frames, without_empty_voxels
from pcdet.ops import VoxelGrid, voxelize
from pcdet.structures import Boxes, declare_field
from pcdet.training import GuardedStep, GuardSettings

declare_field("point_targets", per="point")
declare_field("point_pairs", per="point", frame_column=True)
declare_field("voxel_targets", per="voxel")
declare_field("box_weights", per="box")
declare_field("exposures", per="camera")
declare_field("frame_weight", per="frame")
declare_field("frame_notes", per="frame")
declare_field("radar", per="frame", frame_column=True)
declare_field("class_weights", per="batch")
declare_field("extras.scale", per="batch")

GRID = VoxelGrid((0, 0, 0, 4, 4, 1), (1, 1, 1))
Pair = namedtuple("Pair", "first second")
# Frames so small that the batch often has as many points as voxels or frames.
frame_shapes = st.lists(st.tuples(st.integers(0, 3), st.integers(0, 2)), min_size=1, max_size=4)


def make_scene(number, point_count, box_count):
    rng = np.random.default_rng([number, point_count, box_count])
    points = rng.uniform(0, [4, 4, 1, 1], (point_count, 4)).astype(np.float32)
    voxels = voxelize(torch.from_numpy(points), GRID, 2, 99)
    fields = {
        "point_targets": points[:, 3].copy(),
        "point_pairs": points[:, :2].copy(),
        "voxel_targets": voxels.points[:, 0, 3].numpy(),
        "box_weights": rng.random(box_count),
        "exposures": rng.random(2),
        "frame_weight": number + 1.0,
        "frame_notes": {"number": number},
        "radar": rng.random((box_count + 1, 3)),
    }
    boxes = rng.random((box_count, 7), np.float32)
    return Scene(f"frame {number}", points, boxes, np.full(box_count, "Car"), voxels=voxels, fields=fields)


def make_scenes(shapes):
    return [make_scene(number, *shape) for number, shape in enumerate(shapes)]


def plain(value):
    """As nested lists and dicts, which compare exactly."""
    if isinstance(value, dict):
        return {key: plain(entry) for key, entry in value.items()}
    if isinstance(value, list | tuple):
        return [plain(entry) for entry in value]
    if isinstance(value, torch.Tensor | np.ndarray):
        return value.tolist()
    return value


def assert_is_batch_of(part, expected):
    """A micro-batch keeps the padding of the whole batch's boxes."""
    part = dict(part)
    for key in ("gt_boxes", "box_weights"):
        if key in expected:
            box_count = expected[key].shape[1]
            assert not part[key][:, box_count:].any()
            part[key] = part[key][:, :box_count]
    assert plain(part) == plain(expected)


@given(frame_shapes, st.data())
def test_declared_fields_split_like_collating_the_chosen_frames(shapes, data):
    scenes = make_scenes(shapes)
    frames = sorted(data.draw(st.sets(st.sampled_from(range(len(scenes))), min_size=1)))
    batch = collate(scenes, ["Car"])
    before = plain(batch)
    assert_is_batch_of(select_frames(batch, frames), collate([scenes[frame] for frame in frames], ["Car"]))
    assert plain(batch) == before


def with_undeclared_keys(scenes):
    """What a loop of one's own might add to a batch."""
    batch = collate([without_fields(scene) for scene in scenes], ["Car"])
    intensities = batch["points"][:, 4].clone()
    ids = batch["frame_id"]
    return batch | {
        "labels": intensities,
        "label_array": intensities.numpy()[::-1].copy()[::-1],
        "label_list": intensities.tolist(),
        "heights": batch["voxels"][:, 0, 2],
        "id_array": np.array(ids),
        "metadata": [{"id": name, "pose": torch.eye(4)} for name in ids],
        "box_lists": [torch.from_numpy(scene.boxes) for scene in scenes],
        "nested": EasyDict(ids=ids, deeper={"labels": intensities, "rate": 0.5}),
        "pair": Pair(intensities, np.array(ids)),
        "scales": [{"ids": ids}] * 50,
        "teacher": {"batch_size": len(ids), "points": batch["points"].repeat_interleave(2, dim=0)},
        "unit": "m",
        "nothing": None,
    }


def without_fields(scene):
    return scene.replace(**dict.fromkeys(scene.fields))


@given(frame_shapes, st.data())
def test_undeclared_keys_are_split_rightly_or_refused(shapes, data):
    scenes = make_scenes(shapes)
    frames = sorted(data.draw(st.sets(st.sampled_from(range(len(scenes))), min_size=1)))
    batch = with_undeclared_keys(scenes)
    counts = [len(scenes), len(batch["points"]), len(batch["voxels"])]
    try:
        part = select_frames(batch, frames)
    except ConfigError:
        assert len(set(counts)) < 3 or 4 in counts[1:]  # the poses have four rows
    else:
        assert_is_batch_of(part, with_undeclared_keys([scenes[frame] for frame in frames]))


def test_undeclared_keys_of_an_ordinary_batch_are_split():
    scenes = make_scenes([(30, 2), (20, 0), (25, 1), (40, 3)])
    part = select_frames(with_undeclared_keys(scenes), [1, 3])
    assert_is_batch_of(part, with_undeclared_keys(scenes[1::2]))
    assert isinstance(part["nested"], EasyDict)
    assert isinstance(part["pair"], Pair)


def test_thinning_keeps_the_fields_on_their_rows():
    scenes = make_scenes([(30, 2), (40, 1)])
    batch = collate(scenes, ["Car"])
    part = select_frames(batch | {"labels": batch["point_targets"]}, [1], share=0.25)
    assert len(part["points"]) == 10
    assert len(part["voxels"]) == len(scenes[1].voxels.counts) // 4
    assert plain(part["labels"]) == plain(part["point_targets"]) == plain(part["points"][:, 4])
    assert plain(part["point_pairs"]) == plain(part["points"][:, :3])
    assert plain(part["voxel_targets"]) == plain(part["voxels"][:, 0, 3])
    assert plain(part["radar"][:, 1:]) == plain(scenes[1].fields["radar"])


def test_empty_voxels_go_with_their_fields():
    batch = collate(make_scenes([(30, 2), (40, 1)]), ["Car"])
    batch["voxel_num_points"][::3] = 0
    is_kept = batch["voxel_num_points"] > 0
    result = without_empty_voxels(batch | {"nested": {"heights": batch["voxels"][:, 0, 2]}})
    assert plain(result["voxel_coords"]) == plain(batch["voxel_coords"][is_kept])
    assert plain(result["voxel_targets"]) == plain(result["voxels"][:, 0, 3])
    assert plain(result["nested"]["heights"]) == plain(result["voxels"][:, 0, 2])
    assert all(result[key] is batch[key] for key in ("points", "point_targets", "gt_boxes", "radar"))


def points_of(*frames):
    return torch.tensor([[frame, row, 0, 0] for row, frame in enumerate(frames)], dtype=torch.float32)


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        (
            {"points": points_of(0, 1, 1), "voxel_coords": points_of(0, 0, 1), "x": torch.ones(3)},
            "voxels and as points",
        ),
        ({"points": points_of(1, 1), "x": {"y": ["a", "b"]}}, r'(?s)frames and as points.*declare_field\("x.y"'),
        ({"points": points_of(0, 1, 1), "x": [torch.ones(3), torch.ones(3)]}, "each with a row for each point"),
        ({"points": points_of(0, 1, 1), "x": points_of(0, 1, 1)}, "frame_column=True"),
        ({"points": points_of(0, 1, 1), "x": np.array([0, 1, 1])}, "frame_column=True"),
        ({"points": points_of(0, 1, 1), "point_targets": torch.ones(2)}, "each of the 3 points, but it has 2"),
        ({"box_weights": torch.ones(5)}, "each of the 2 frames, but it has 5"),
    ],
)
def test_what_cannot_be_told_is_refused(keys, message):
    with pytest.raises(ConfigError, match=message):
        select_frames({"batch_size": 2, **keys}, [1])


def test_equal_lengths_are_no_obstacle_where_they_keep_the_same_rows():
    batch = {"batch_size": 2, "points": points_of(0, 1), "voxel_coords": points_of(0, 1), "x": ["a", "b"]}
    assert select_frames(batch, [1])["x"] == ["b"]


def test_what_belongs_to_the_whole_batch_stays_whole(caplog):
    batch = {
        "batch_size": 2,
        "frame_id": ["a", "b"],
        "class_weights": torch.ones(2),
        "extras": {"scale": [1, 2], "times": [3, 4]},
        "calibrations": {"a": torch.eye(2), "b": torch.eye(2)},
        "temperature": torch.tensor(2.0),
    }
    part = select_frames(batch, [1])
    assert all(part[key] is batch[key] for key in ("class_weights", "calibrations", "temperature"))
    assert part["extras"] == {"scale": [1, 2], "times": [4]}
    assert caplog.text == ""


def test_a_key_of_no_known_length_stays_whole_and_is_named_once(caplog):
    batch = {"batch_size": 2, "five_of_something": torch.ones(5)}
    for frame in (0, 1):
        assert select_frames(batch, [frame])["five_of_something"] is batch["five_of_something"]
    assert caplog.text.count('declare_field("five_of_something"') == 1


def test_a_built_in_name_may_mean_something_else():
    dense_grids = torch.rand(2, 4, 4, 4)
    assert torch.equal(select_frames({"batch_size": 2, "voxels": dense_grids}, [1])["voxels"], dense_grids[1:])


def test_nested_tensors_move_to_the_device():
    tensor = torch.ones(1, 7)
    batch = {"nested": EasyDict(pair=[tensor, "a"]), "pair": Pair(tensor, [Boxes(tensor)]), "names": ["a"]}
    moved = batch_to_device(batch, "meta")
    assert moved["nested"].pair[0].is_meta
    assert moved["pair"].first.is_meta
    assert moved["pair"].second[0].boxes.is_meta
    assert moved["names"] is batch["names"]
    assert batch["nested"].pair[0] is tensor


def loss_of_every_field(model, batch):
    """A mean over the frames, to which each field adds through the rows that it belongs to."""
    weights = batch["frame_weight"]
    point_errors = model(batch["points"][:, 1:].double())[:, 0] - batch["point_targets"]
    voxel_errors = model(batch["voxels"][:, 0].double())[:, 0] - batch["voxel_targets"]
    box_errors = model(batch["gt_boxes"][..., :4].double())[..., 0] * batch["box_weights"]
    notes = torch.tensor([note["number"] for note in batch["frame_notes"]])
    total = (point_errors.square() * weights[batch["points"][:, 0].long()]).sum()
    total += (voxel_errors.square() * weights[batch["voxel_coords"][:, 0].long()]).sum()
    total += (box_errors.sum(1) * (batch["exposures"].sum(1) + notes)).sum()
    return total / batch["batch_size"]


@pytest.mark.parametrize("shapes", [[(1, 1), (2, 0), (1, 2), (1, 1)], [(30, 2), (20, 0), (25, 1), (40, 3)]])
@pytest.mark.parametrize("frames_per_pass", [1, 2])
def test_a_split_step_has_the_whole_batchs_gradient(shapes, frames_per_pass):
    batch = collate(make_scenes(shapes), ["Car"])
    model = nn.Linear(4, 1).double()
    [gradient] = torch.autograd.grad(loss_of_every_field(model, batch), model.weight)
    expected = model.weight.detach() - gradient
    sizes = []

    def loss_fn(model, micro_batch):
        sizes.append(micro_batch["batch_size"])
        return loss_of_every_field(model, micro_batch)

    optimizer = torch.optim.SGD(model.parameters(), lr=1)
    GuardedStep(model, optimizer, GuardSettings(frames_per_pass=frames_per_pass), loss_fn=loss_fn)(batch)
    assert sizes == [frames_per_pass] * (4 // frames_per_pass)
    torch.testing.assert_close(model.weight.detach(), expected)


def test_an_ambiguous_key_stops_a_step_and_is_not_skipped():
    model = nn.Linear(4, 1)
    batch = {"batch_size": 2, "points": points_of(0, 1, 1), "voxel_coords": points_of(0, 0, 1), "x": torch.ones(3)}
    step = GuardedStep(
        model,
        torch.optim.SGD(model.parameters(), lr=1),
        GuardSettings(frames_per_pass=1),
        loss_fn=lambda model, micro_batch: model(micro_batch["points"]).mean(),
    )
    with pytest.raises(ConfigError, match=r'declare_field\("x"'):
        step(batch)
