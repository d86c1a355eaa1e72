"""The detector: one class for every model, assembled from the components that a config names."""

import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple, cast

import torch
from torch import Tensor, nn

from pcdet.errors import ConfigError
from pcdet.models.batch import Batch
from pcdet.models.component import Component, DenseHead, PointHead
from pcdet.models.grid_check import check_grid
from pcdet.models.head_results import checked_boxes, checked_losses
from pcdet.models.layout import Layout, handed_on
from pcdet.models.model_settings import read_model_block, refuse_unknown_slots, without_foreign_camera_blocks
from pcdet.models.postprocess.recall import count_recalled
from pcdet.models.postprocess.selection import Candidates, Detections, select_detections
from pcdet.models.postprocess.tta import mirrored
from pcdet.models.roi_heads.proposals import Rois, RoITargets
from pcdet.models.roi_heads.roi_head import RoIHead
from pcdet.models.run_order import Call, Role, calls_of, data_keys, in_running_order, unmet_need
from pcdet.models.slots import CAMERA_SLOTS, REGISTRIES, SLOTS, Slot


class _LazyBoxes(NamedTuple):
    """A head's boxes, which are decoded only if they are wanted.

    Attributes:
        candidates: Gives all of them, for a later component.
        proposals: Gives those for a second stage. They differ only for a head that selects its own RoIs.
        final: Gives the model's result. It differs only for a head that selects its own detections.
    """

    candidates: Callable[[], Candidates]
    proposals: Callable[[], Candidates]
    final: Callable[[], Candidates | list[Detections]]


@dataclass
class _Progress:
    """What one forward pass has worked out so far. It lives only as long as that pass.

    Attributes:
        batch: A copy of the caller's batch, with what the components have added.
        with_losses: Whether heads compute their losses.
        predictions: The latest dense head's.
        boxes: Those of the latest head that proposes any.
        rois: The second stage's input.
        roi_targets: What each of those RoIs should become, in training.
        losses: The terms of each head, by its slot.
        logged: Further scalars for the log.
    """

    batch: Batch
    with_losses: bool
    predictions: Any = None
    boxes: _LazyBoxes | None = None
    rois: Rois | None = None
    roi_targets: RoITargets | None = None
    losses: dict[Slot, dict[str, Tensor]] = field(default_factory=dict)
    logged: dict[str, Any] = field(default_factory=dict)


class Detector(nn.Module):
    """A 3D object detector, assembled from the components that a config names.

    The components are built in the order of their slots, each from the layout that the one before passes on. They run
    in that order too, except that one waits for the keys that it `needs`. The last head that proposes boxes has the
    final say. Each component is an attribute, such as `backbone_3d`, which is also its prefix in checkpoints.

    Args:
        model_cfg: A config's MODEL block.
        layout: The layout of the data that the model will see, such as a `Pipeline`'s.

    Attributes:
        settings: The checked MODEL block.
        layout: The layout of the data.
        dense_head: The dense head, or None. Any other slot that is empty has no attribute.
        global_step: `[1]` int64, the number of steps that have been trained.

    Raises:
        ConfigError: If a slot or a component is unknown, if the components do not fit each other or the grid, or if
            none of them predicts boxes.
    """

    dense_head: DenseHead | None
    roi_head: RoIHead
    global_step: Tensor

    def __init__(self, model_cfg: Mapping[str, Any], layout: Layout) -> None:
        super().__init__()
        if type(self).forward is Detector.forward:  # a subclass with a forward of its own may use further blocks
            refuse_unknown_slots(model_cfg)
        else:
            model_cfg = without_foreign_camera_blocks(model_cfg)
        self.settings, blocks = read_model_block(model_cfg)
        self.layout = layout.replace(point_channels=layout.channels)
        self.register_buffer("global_step", torch.zeros(1, dtype=torch.int64))

        calls: list[Call] = []
        layout = self.layout
        for name in blocks:
            slot = SLOTS[name]
            component = self._build_component(slot, blocks, layout, calls)
            self.add_module(slot.attribute, component)
            calls += calls_of(slot, component)
            layout = handed_on(layout, component.layout, calls[-1].gives)
        if "DENSE_HEAD" not in blocks:
            self.dense_head = None

        self._calls = in_running_order(calls, data_keys(self.layout))
        check_grid(layout)
        self._check_last_head()

    def _build_component(self, slot: Slot, blocks: Mapping[str, Any], layout: Layout, earlier: Sequence[Call]) -> Any:
        block = blocks[slot.name]
        registry = REGISTRIES[slot.name]
        kind = registry.classes[block["NAME"]]
        if issubclass(kind, Component):
            return registry.build(block, f"MODEL.{slot.name}", layout)

        from pcdet.compat.modules import adopt

        components = [(call, self._component(call)) for call in earlier]
        return adopt(kind, slot.name, block, layout, self.layout, components, _read_after(slot, blocks))

    def _check_last_head(self) -> None:
        """Check that some head gives boxes, and that the config says how to select among them."""
        proposers = [call for call in self._calls if "candidates" in call.gives]
        if not proposers:
            problem = "MODEL.DENSE_HEAD is missing, and no other component predicts boxes"
            raise ConfigError(problem, fix="add a DENSE_HEAD, or use a POINT_HEAD that gives `candidates`")
        last = proposers[-1]
        selects_detections = last.role is Role.DENSE_HEAD and self._component(last).selects_detections
        if not selects_detections and not self.settings.post_processing.box_fusion:
            self.settings.post_processing.needed_nms()
        for first, second in itertools.pairwise(proposers):
            second_stage = self._component(second)
            if isinstance(second_stage, RoIHead) and not _selects_rois(self._component(first)):
                second_stage.settings.needed_nms(self.training)

    def _component(self, call: Call) -> Any:
        """It is looked up for each call, so that a component can be swapped after the model is built."""
        return getattr(self, call.slot.attribute)

    def loss_normalisers(self, batch: Batch) -> dict[str, float]:
        """Count what the heads divide their losses by, so that micro-batches can be weighed like the whole batch.

        See `DenseHead.normalisers`. On a batch that is still on the host, this waits for no device.

        Args:
            batch: The whole batch, with its `gt_boxes`.

        Returns:
            The counts for each frame, by name.

        Raises:
            ConfigError: If two heads use the same name.
        """
        normalisers: dict[str, float] = {}
        for call in self._calls:
            head = self._component(call)
            if call.role is not Role.DENSE_HEAD and not isinstance(head, PointHead):
                continue
            for name, count in head.normalisers(batch["gt_boxes"]).items():
                if name in normalisers:
                    problem = f"{call.label} and another head both have a normaliser named {name}"
                    raise ConfigError(problem, fix="rename it in one of them")
                normalisers[name] = float(count)
        return normalisers

    def forward(self, batch: Batch) -> Any:
        """Compute the losses in training mode, and otherwise detect objects.

        Args:
            batch: The frames, on the model's device. It is not changed. Training needs its `gt_boxes`.

        Returns:
            In training mode `({"loss": total}, terms, {})`, as in OpenPCDet. The terms are for the log, and are
            detached tensors, so that nothing waits for the device. Otherwise `(detections, recall)`: the `Detections`
            of each frame, and counts of the labels that were found, which are empty without `gt_boxes`.
        """
        progress = self._run(self._calls, batch, with_losses=self.training)
        if self.training:
            total, terms = _total_loss(progress)
            return {"loss": total}, terms, {}
        assert progress.boxes is not None
        with _full_precision(progress.batch):
            detections = progress.boxes.final()
            if isinstance(detections, Candidates):
                detections = select_detections(detections, self.settings.post_processing)
            return detections, self._recall(detections, progress)

    def candidates_of(self, batch: Batch) -> Candidates:
        """Run the whole model, and give the last head's boxes before any is dropped by a threshold or by NMS.

        Args:
            batch: The frames, on the model's device. It is not changed.

        Returns:
            The boxes in the LiDAR frame, with their class logits.
        """
        progress = self._run(self._calls, batch, with_losses=False)
        assert progress.boxes is not None
        with _full_precision(progress.batch):
            return progress.boxes.candidates()

    def first_stage(self, batch: Batch) -> tuple[Batch, Any]:
        """Run the components up to the dense head and no further, without losses or decoding.

        Args:
            batch: The frames, on the model's device. It is not changed.

        Returns:
            A copy of the batch with the features that were added, and the dense head's predictions.

        Raises:
            ConfigError: If the model has no dense head.
        """
        for call in self._calls:
            if call.slot.name == "DENSE_HEAD":
                progress = self._run([*self._calls_before(call), call], batch, with_losses=False)
                return progress.batch, progress.predictions
        raise ConfigError("the model has no dense head, so it has no such predictions", fix="call the model itself")

    def _calls_before(self, call: Call) -> list[Call]:
        return list(itertools.takewhile(lambda other: other is not call, self._calls))

    def _run(self, calls: Sequence[Call], batch: Batch, with_losses: bool) -> _Progress:
        """The loop over the components."""
        progress = _Progress(batch.copy(), with_losses)
        for call in calls:
            _provide_needs(call, progress)
            if call.role is Role.DENSE_HEAD:
                self._run_dense_head(call, progress)
            elif call.role is Role.POINT_HEAD:
                self._run_point_head(call, progress)
            elif call.role is Role.PROPOSALS:
                self._pick_rois(call, progress)
            elif call.role is Role.ROI_HEAD:
                self._run_roi_head(call, progress)
            else:
                self._run_features(call, progress)
        return progress

    def _run_features(self, call: Call, progress: _Progress) -> None:
        progress.batch = self._component(call)(progress.batch)
        if "candidates" in call.gives:
            candidates = _entries(progress.batch)["candidates"]
            progress.boxes = self._lazy_boxes(call, lambda: candidates)

    def _run_dense_head(self, call: Call, progress: _Progress) -> None:
        head = self._component(call)
        predictions = head(progress.batch)
        if head.mirrors and not self.training:
            flipped = [head(self._mirrored_features(call, progress.batch, signs)) for signs in head.mirrors]
            predictions = head.merge_mirrored(predictions, flipped)
        progress.predictions = predictions
        if progress.with_losses:
            with _full_precision(progress.batch):
                progress.losses[call.slot] = checked_losses(head.losses(predictions, progress.batch), call.label)
            progress.logged.update(head.logged(predictions))
        if "candidates" in call.gives:
            candidates = partial(head.candidates, predictions)
            progress.boxes = self._lazy_boxes(call, candidates, final=partial(head.decode, predictions))
            if _selects_rois(head):
                progress.boxes = progress.boxes._replace(proposals=partial(head.proposals, predictions))

    def _mirrored_features(self, head: Call, batch: Batch, signs: tuple[int, int]) -> Batch:
        """Run everything before a head on a mirror image of the batch."""
        return self._run(self._calls_before(head), mirrored(batch, signs, self.layout), with_losses=False).batch

    def _run_point_head(self, call: Call, progress: _Progress) -> None:
        head = self._component(call)
        progress.batch = head(progress.batch)
        if progress.with_losses:
            with _full_precision(progress.batch):
                progress.losses[call.slot] = checked_losses(head.losses(progress.batch), call.label)
        if "candidates" in call.gives:
            progress.boxes = self._lazy_boxes(call, partial(head.candidates, progress.batch))

    def _pick_rois(self, call: Call, progress: _Progress) -> None:
        """Keep the best candidates. In training, a sample of those is matched with the labels."""
        head = self._component(call)
        entries = _entries(progress.batch)
        with _full_precision(progress.batch), torch.no_grad():
            rois = head.propose(entries["candidates"])
        if progress.with_losses:
            targets = head.targets(rois, progress.batch["gt_boxes"])
            progress.roi_targets = targets
            rois = targets.rois
        progress.rois = rois
        entries["rois"] = rois.boxes
        entries["roi_labels"] = rois.labels

    def _run_roi_head(self, call: Call, progress: _Progress) -> None:
        assert progress.rois is not None
        head = self._component(call)
        predictions = head(progress.batch, progress.rois.boxes)
        if progress.with_losses:
            with _full_precision(progress.batch):
                progress.losses[call.slot] = checked_losses(head.losses(predictions, progress.roi_targets), call.label)
        rois = progress.rois
        proposals = _entries(progress.batch)["candidates"]
        progress.boxes = self._lazy_boxes(call, lambda: _passing_on_nan(head.decode(predictions, rois), proposals))

    def _lazy_boxes(
        self,
        call: Call,
        candidates: Callable[[], Candidates],
        final: Callable[[], Candidates | list[Detections]] | None = None,
    ) -> _LazyBoxes:
        """A head's boxes, with their shapes checked once they are decoded. By default `candidates` are also final."""
        classes = len(self.layout.class_names)
        decode_final = final or candidates

        def checked_candidates() -> Candidates:
            return checked_boxes(candidates(), call.label, classes)

        return _LazyBoxes(
            candidates=checked_candidates,
            proposals=checked_candidates,
            final=lambda: checked_boxes(decode_final(), call.label, classes),
        )

    def _recall(self, detections: list[Detections], progress: _Progress) -> dict[str, int]:
        """Count the labels that the detections overlap, and those that the RoIs do."""
        if "gt_boxes" not in progress.batch:
            return {}
        settings = self.settings.post_processing
        gt_boxes = progress.batch["gt_boxes"].unbind()
        recall = count_recalled([frame["pred_boxes"] for frame in detections], gt_boxes, settings)
        if progress.rois is not None:
            recall |= count_recalled(progress.rois.boxes.unbind(), gt_boxes, settings, "roi")
        return recall


def _read_after(slot: Slot, blocks: Mapping[str, Any]) -> tuple[str, ...]:
    """The keys that the component after a slot reads, as far as its class says."""
    names = [name for name in blocks if name not in ("PFE", *CAMERA_SLOTS) and SLOTS[name].position > slot.position]
    if not names:
        return ()
    kind = REGISTRIES[names[0]].classes[blocks[names[0]]["NAME"]]
    return getattr(kind, "needs", ()) or SLOTS[names[0]].needs


def _entries(batch: Batch) -> dict[str, Any]:
    """The batch itself, as a dict with any keys."""
    return cast(dict[str, Any], batch)


def _selects_rois(head: nn.Module) -> bool:
    """In a head's slot any module will do, and it may lack the attribute."""
    return getattr(head, "selects_rois", False)


def _provide_needs(call: Call, progress: _Progress) -> None:
    """Decode the candidates if a call reads them, and check the needs that could not be checked in advance."""
    if "candidates" in call.needs and progress.boxes is not None:
        decode = progress.boxes.proposals if call.role is Role.PROPOSALS else progress.boxes.candidates
        with _full_precision(progress.batch), torch.no_grad():
            _entries(progress.batch)["candidates"] = decode()
    for key in call.unconfirmed:
        if key not in progress.batch:
            raise unmet_need(call, key)


def _passing_on_nan(refined: Candidates, proposals: Candidates) -> Candidates:
    """A proposal with a NaN score is dropped. So that its frame does not merely seem empty, all scores become NaN."""
    if not isinstance(refined, Candidates):  # the check of a head's results says what is wrong
        return refined
    return refined._replace(logits=refined.logits.masked_fill(proposals.logits.isnan().any(), torch.nan))


def _total_loss(progress: _Progress) -> tuple[Tensor, dict[str, Any]]:
    """Add up each head's terms, and then the heads. Returns the total, and everything for the log."""
    terms: dict[str, Tensor] = {}
    head_sums: dict[str, Tensor] = {}
    for slot, losses in progress.losses.items():
        head_sums[slot.loss_name] = torch.stack(list(losses.values())).sum()
        for name, term in losses.items():
            if name in terms:  # an earlier head has a term of that name
                name = f"{slot.attribute}_{name}"
            terms[name] = term
    total = torch.stack(list(head_sums.values())).sum()
    detached = {name: term.detach() for name, term in (terms | head_sums).items()}
    return total, progress.logged | detached


@contextmanager
def _full_precision(batch: Batch) -> Iterator[None]:
    """Switch autocast off wherever the batch's tensors are: geometry and losses are kept out of half precision."""
    device_types = {value.device.type for value in batch.values() if isinstance(value, Tensor)}
    with ExitStack() as stack:
        for device_type in device_types:
            if torch.is_autocast_enabled(device_type):
                stack.enter_context(torch.autocast(device_type, enabled=False))
        yield
