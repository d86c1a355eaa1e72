"""The branches of one head: which ones its settings ask for, and the calls that the head makes to all of them."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, ClassVar

import torch
from pydantic import PositiveInt, model_validator
from torch import Tensor, nn

from pcdet.config.settings import Settings, parse_settings
from pcdet.config.yaml_format import plain
from pcdet.errors import ConfigError
from pcdet.models.dense_heads.box_branches import BoxBranch, Heatmap
from pcdet.models.dense_heads.branch import BRANCHES, Branch, BranchSettings, MatchedObjects
from pcdet.models.layers.blocks import kaiming_
from pcdet.models.layout import Layout
from pcdet.models.postprocess.selection import Detections, split_by_frame
from pcdet.models.targets.centers import Centers, decode_centers

Outputs = Mapping[str, Tensor]  # each branch's `[..., channels]`, by its name
MakeLayers = Callable[[int, int], nn.Module]  # from a branch's output channels and number of layers to its layers

_WHERE = "MODEL.DENSE_HEAD.SEPARATE_HEAD_CFG.HEAD_DICT"
_LARGEST_LOG_SIZE = 5  # 148 m; an untrained head's sizes could otherwise overflow in a loss


class _AnyKey(frozenset[str]):
    def __contains__(self, key: object) -> bool:
        return True


class HeadDictEntrySettings(BranchSettings):
    """One entry of `HEAD_DICT`. A kind of branch may add keys of its own."""

    inert_keys = _AnyKey()  # they are checked when the branch is built


class SeparateHeadSettings(Settings):
    """The branches that a head has beside its heatmap."""

    code_order: ClassVar[tuple[str, ...]] = ("center", "center_z", "dim", "rot", "vel")
    heatmap_name: ClassVar[str] = "hm"

    head_order: tuple[str, ...] | None = None
    """The branches whose outputs make up a box, in that order. By default all but `vel`, which adds velocities."""
    head_dict: dict[str, HeadDictEntrySettings] | None = None
    """Each branch's settings, by its registered name. A name that is not in `HEAD_ORDER` adds that branch."""

    @property
    def box_branches(self) -> tuple[str, ...]:
        """The names of the code's parts, in order."""
        return self.head_order or self.code_order[:-1]

    @property
    def box_columns(self) -> int:
        """The values of a decoded box."""
        if "vel" in self.box_branches:
            return 9
        return 7

    @property
    def entries(self) -> dict[str, BranchSettings]:
        """`HEAD_DICT`, after the default entries of any box branches that it leaves out."""
        given: dict[str, BranchSettings] = dict(self.head_dict or {})
        defaults = {name: BranchSettings() for name in self.box_branches if name not in given}
        return defaults | given

    @model_validator(mode="after")
    def _whole_box(self) -> "SeparateHeadSettings":
        without_velocity = self.code_order[:-1]
        if self.head_order not in (None, without_velocity, self.code_order):
            raise ValueError(
                f"HEAD_ORDER must be {', '.join(without_velocity)}, and optionally vel; "
                "any other branch is listed in HEAD_DICT alone"
            )
        return self


class BranchedHeadSettings(Settings):
    """The keys of every head that is made of branches."""

    use_bias_before_norm: bool = False
    """Whether the convolutions before a BatchNorm have a bias. Some checkpoints have one."""
    num_hm_conv: PositiveInt = 2
    """The layers of the heatmap's branch, the output layer included."""
    separate_head_cfg: SeparateHeadSettings = SeparateHeadSettings()
    """The other branches."""

    @model_validator(mode="before")
    @classmethod
    def _move_keys_to_branches(cls, block: Any) -> Any:
        """Move the `head_keys` of each listed branch into its entry, so that the head never sees them."""
        if not isinstance(block, Mapping):
            return block
        block = plain(block)  # a copy
        for name, entry in _nested_block(block, ["SEPARATE_HEAD_CFG", "HEAD_DICT"]).items():
            if name in BRANCHES and isinstance(entry, dict):
                _move_keys(block, BRANCHES.classes[name].head_keys, entry)
        return block


class BranchSet:
    """The branches that a head's settings ask for.

    Args:
        settings: The head's settings.
        layout: The layout of the head's input.

    Attributes:
        by_name: All branches, in the order of their layers. The heatmap is last.
        extra: Those that are neither the heatmap nor a part of the box. They bring their own losses.
        code_size: The values of a box's code.

    Raises:
        ConfigError: If `HEAD_DICT` lists a branch that is not registered, or that does not fit.
    """

    def __init__(self, settings: BranchedHeadSettings, layout: Layout) -> None:
        self._layout = layout
        self._box_names = settings.separate_head_cfg.box_branches
        self._heatmap_name = settings.separate_head_cfg.heatmap_name

        entries = settings.separate_head_cfg.entries
        self._listed = {name: _make_branch(name, entry, settings, layout) for name, entry in entries.items()}
        heatmap = Heatmap(BranchSettings(num_conv=settings.num_hm_conv), layout, settings)
        self.by_name = {**self._listed, self._heatmap_name: heatmap}
        self.extra = {name: branch for name, branch in self._listed.items() if name not in self._box_names}
        self.code_size = sum(self.by_name[name].channels for name in self._box_names)

    def build_layers(self, make_layers: MakeLayers, classes: int, *, kaiming: bool) -> nn.ModuleDict:
        """Build the layers of every branch.

        Args:
            make_layers: Builds those of one branch.
            classes: The heatmap's channels.
            kaiming: Whether all but the heatmap's start from Kaiming's distribution, and not from torch's default.

        Returns:
            The layers, by their branches' names.
        """
        layers = nn.ModuleDict()
        for name, branch in self._listed.items():
            layers[name] = make_layers(branch.channels, branch.settings.num_conv)
        if kaiming:
            kaiming_(layers)
        layers[self._heatmap_name] = make_layers(classes, self.by_name[self._heatmap_name].settings.num_conv)
        for name, branch in self.by_name.items():
            branch.initialise(layers[name])
        return layers

    def logits(self, outputs: Outputs) -> Tensor:
        """The heatmap's output, `[..., classes]`."""
        return outputs[self._heatmap_name]

    def codes(self, outputs: Outputs) -> Tensor:
        """The box branches' outputs side by side, `[..., code_size]`."""
        return torch.cat([outputs[name] for name in self._box_names], dim=-1)

    def matched(self, codes: Tensor, origins: Tensor, objects: Centers, valid: Tensor) -> MatchedObjects:
        """Decode the boxes that were predicted for the objects.

        Args:
            codes: `[B, N, code_size]`: their codes.
            origins: `[B, N, 2]`: the x and y, in cells, from which the codes count.
            objects: The objects, `[B, N]`.
            valid: `[B, N]` bool: the slots that hold one.
        """
        centre, log_size, rest = _cut_off_empty_slots(codes, valid).tensor_split((3, 6), dim=2)
        codes = torch.cat([centre, log_size.clamp(-_LARGEST_LOG_SIZE, _LARGEST_LOG_SIZE), rest], dim=2)
        return MatchedObjects(decode_centers(codes, origins, self._layout), objects.boxes, objects.classes + 1, valid)

    def extra_losses(self, outputs: Outputs, matched: MatchedObjects) -> dict[str, Tensor]:
        """The extra branches' losses, each summed over the objects, from their `outputs` there: `[B, N, channels]`."""
        sums: dict[str, Tensor] = {}
        for name, branch in self.extra.items():
            for term, losses in branch.losses(_cut_off_empty_slots(outputs[name], matched.valid), matched).items():
                _check_shape(losses, matched.valid.shape, f"the loss {term} of the branch {name}")
                sums = joined(sums, {term: losses.where(matched.valid, 0).sum()})
        return sums

    def rescore(self, outputs: Outputs, scores: Tensor, labels: Tensor) -> Tensor:
        """The `scores: [N]` of boxes with these `labels: [N]`, after each extra branch's correction in turn."""
        for name, branch in self.extra.items():
            scores = branch.rescore(outputs[name], scores, labels)
            _check_shape(scores, labels.shape, f"the scores of the branch {name}")
        return scores

    def detections(
        self, outputs: Outputs, boxes: Tensor, scores: Tensor, labels: Tensor, is_kept: Tensor, has_nan: Tensor
    ) -> list[Detections]:
        """Each frame's detections, with the fields that the extra branches add. It takes one host read.

        Args:
            outputs: At least the extra branches' predictions for the boxes, each `[B, K, channels]`.
            boxes: `[B, K, 7 or 9]`.
            scores: `[B, K]`.
            labels: `[B, K]`, counted from 1.
            is_kept: `[B, K]` bool: the boxes that are reported.
            has_nan: A bool scalar: whether any score was NaN, which is an error.
        """
        fields = {"pred_boxes": boxes, "pred_scores": scores, "pred_labels": labels}
        frames = split_by_frame(joined(fields, {name: outputs[name] for name in self.extra}), is_kept, has_nan)
        return [self._with_extra_fields(frame) for frame in frames]

    def _with_extra_fields(self, frame: dict[str, Tensor]) -> Detections:
        """Replace the extra branches' outputs in one frame's detections by their fields."""
        boxes = frame["pred_boxes"]
        detections: Any = {key: values for key, values in frame.items() if key not in self.extra}
        for name, branch in self.extra.items():
            for key, values in branch.fields(frame[name], boxes).items():
                _check_shape(values, (boxes.shape[0], *values.shape[1:]), f"the field {key} of the branch {name}")
                detections = joined(detections, {key: values})
        return detections


def joined(first: Mapping[str, Tensor], second: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Both dicts as one. A branch's loss or field must not silently take the place of another."""
    taken = sorted(first.keys() & second.keys())
    if taken:
        problem = f"{_WHERE}: a branch gives {taken[0]}, which the head has already"
        raise ConfigError(problem, fix="use another name in the branch's class")
    return {**first, **second}


def _cut_off_empty_slots(values: Tensor, valid: Tensor) -> Tensor:
    """Masking the loss alone would let a NaN through, since its gradient times zero is still NaN."""
    return values.where(valid[..., None], values.detach())


def _make_branch(name: str, entry: BranchSettings, head_settings: BranchedHeadSettings, layout: Layout) -> Branch:
    """Build the branch that an entry of `HEAD_DICT` names, with the entry checked against its own `Settings`."""
    where = f"{_WHERE}.{name}"
    branches = head_settings.separate_head_cfg
    if name == branches.heatmap_name:
        raise ConfigError(f"{where}: the head builds its heatmap itself", fix="remove the entry, and use NUM_HM_CONV")
    if name not in BRANCHES:
        fix = "remove the entry, or define the branch with `register_branch` in a file given with --plugin"
        raise ConfigError(BRANCHES.describe_unknown(name, _WHERE), fix=fix)

    kind: type[Branch] = BRANCHES.classes[name]
    if issubclass(kind, BoxBranch) and name not in branches.box_branches:
        problem = f"{where} is a part of a box, but HEAD_ORDER has only {', '.join(branches.box_branches)}"
        raise ConfigError(problem, fix="list the same parts in both")

    settings = parse_settings(kind.Settings, entry.model_dump(exclude_unset=True), where)
    branch = kind(settings, layout, head_settings)
    if settings.out_channels not in (None, branch.channels):
        problem = f"{where}.out_channels is {settings.out_channels}, but this branch has {branch.channels}"
        raise ConfigError(problem, fix=f"set it to {branch.channels}, or remove it")
    return branch


def _check_shape(values: Tensor, expected: Sequence[int], what: str) -> None:
    """A wrong shape could broadcast, and would then give a wrong result without any error."""
    if tuple(values.shape) != tuple(expected):
        problem = f"{_WHERE}: {what} must have shape {list(expected)}, not {list(values.shape)}"
        raise ConfigError(problem, fix="return one value for each box, and leave sums and means to the head")


def _move_keys(block: dict[str, Any], head_keys: Mapping[str, str], entry: dict[str, Any]) -> None:
    """Take each dotted path of `head_keys` out of the head's `block`, and put its value into the branch's `entry`."""
    for path, field in head_keys.items():
        *parents, key = path.split(".")
        value = _nested_block(block, parents).pop(key, None)
        if value is None:
            continue
        if field in entry:
            raise ValueError(f"{path} and {field} in HEAD_DICT are one setting; give only one of them")
        entry[field] = value


def _nested_block(block: Any, path: Sequence[str]) -> dict[str, Any]:
    """The block at `path`, or an empty one. Whatever is malformed on the way is left for the validation to name."""
    for key in path:
        block = block.get(key)
        if not isinstance(block, dict):
            return {}
    return block
