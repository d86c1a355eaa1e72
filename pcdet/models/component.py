"""What a component of a detector is, the kinds of head that the detector knows, and how a component is registered."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, ClassVar, TypeVar

from torch import Tensor, nn

from pcdet.errors import ConfigError
from pcdet.models.batch import Batch
from pcdet.models.layout import Layout
from pcdet.models.postprocess.selection import Candidates, Detections, Selected
from pcdet.models.slots import REGISTRIES, slot_names

ComponentClass = TypeVar("ComponentClass", bound=type)


class Component(nn.Module):
    """Fills one slot of a detector.

    A subclass is built as `Class(settings, layout)`. There `settings` is an instance of its nested `Settings` class,
    and `layout` describes its input. Its `forward(batch)` adds its results to the batch, and returns the batch.

    A component keeps nothing between calls and changes no tensor of the batch in place, because a training step may be
    run twice.

    Declaring `needs` and `gives`, on the class or in the constructor, lets the detector order the components and find a
    missing one when the model is built. A component that declares neither runs in its slot's usual place, and may add
    anything to the batch. The same freedom goes to a subclass that overrides `forward` without declaring them again.

    Args:
        layout: The layout of the component's output.

    Attributes:
        layout: The layout of its output.
        needs: The keys of the batch that it reads. `rois` and `roi_labels` make it wait for the second stage's
            proposals, and `candidates` for a head's boxes.
        gives: The keys of the batch that it adds or replaces.
    """

    needs: tuple[str, ...] = ()
    gives: tuple[str, ...] = ()

    def __init__(self, layout: Layout) -> None:
        super().__init__()
        self.layout = layout


class DenseHead(Component):
    """Predicts boxes all over a feature map: the detections of a one-stage model, or a second stage's proposals.

    Its `forward(batch)` returns predictions of any type, and not the batch. The detector hands them to the methods
    below, outside half precision.

    Attributes:
        selects_detections: Whether `decode` does its own NMS and returns each frame's detections.
        selects_rois: Whether `proposals` does too, so that a second stage needs no NMS of its own.
        mirrors: For testing with flips, the signs of x and y in each further copy of a batch that evaluation runs.
    """

    needs: tuple[str, ...] = ("spatial_features_2d",)
    gives: tuple[str, ...] = ("candidates",)
    selects_detections: ClassVar[bool] = False
    selects_rois: ClassVar[bool] = False
    mirrors: tuple[tuple[int, int], ...] = ()

    def normalisers(self, gt_boxes: Tensor) -> dict[str, Tensor]:
        """Count what a loss is divided by, if that is a count over the whole batch.

        The guarded step asks before it splits a batch, and gives each micro-batch the result as `loss_normalisers`.

        Args:
            gt_boxes: `[B, M, 8 or more]`, as in a batch.

        Returns:
            Each count divided by the number of frames, by a name of the head's choice.
        """
        return {}

    def losses(self, predictions: Any, batch: Batch) -> dict[str, Tensor]:
        """Compute the losses. Training minimises their sum.

        Args:
            predictions: What `forward` returned.
            batch: The batch, with its `gt_boxes`.

        Returns:
            Weighted scalar terms by their names in the log, each a mean over the frames.
        """
        raise NotImplementedError

    def logged(self, predictions: Any) -> Mapping[str, Any]:
        """Give further scalars for the log, which are no part of the loss.

        Args:
            predictions: What `forward` returned.

        Returns:
            The scalars by name.
        """
        return {}

    def decode(self, predictions: Any) -> Candidates | list[Detections]:
        """Turn predictions into boxes, in metres and radians in the LiDAR frame.

        Args:
            predictions: What `forward` returned.

        Returns:
            Candidates, from which the detector selects. With `selects_detections`, each frame's detections instead.
        """
        raise NotImplementedError

    def candidates(self, predictions: Any) -> Candidates:
        """Give every box before any is dropped, for a second stage or an exported model.

        A head with `selects_detections` has to override this to serve either.

        Args:
            predictions: What `forward` returned.

        Returns:
            The boxes with their class logits.
        """
        decoded = self.decode(predictions)
        if not isinstance(decoded, Candidates):
            raise NotImplementedError(f"{type(self).__name__} selects its detections, and defines no `candidates`")
        return decoded

    def proposals(self, predictions: Any) -> Selected:
        """Give the boxes that become a second stage's RoIs, if the head `selects_rois`.

        Args:
            predictions: What `forward` returned.

        Returns:
            The boxes with their class logits, as `Selected`. Those that were dropped have logits of `-inf`.
        """
        raise NotImplementedError

    def merge_mirrored(self, own: Any, mirrored: Sequence[Any]) -> Any:
        """Merge the predictions for a batch with those for its mirror images.

        Args:
            own: The predictions for the batch as it is.
            mirrored: The predictions for each of `mirrors`.

        Returns:
            Predictions for the batch as it is.
        """
        raise NotImplementedError


class PointHead(Component):
    """Predicts something for each point, keypoint or voxel, and has a loss.

    Its `forward(batch)` adds its predictions to the batch like any component's, so later components can read them. The
    detector calls the methods below outside half precision. It may fill any slot, as a backbone with a loss would.

    With `candidates` among its `gives`, it proposes boxes as a dense head does: they are the second stage's input if
    there is one, and otherwise become the detections.
    """

    def normalisers(self, gt_boxes: Tensor) -> dict[str, Tensor]:
        """Count what a loss is divided by, as `DenseHead.normalisers` does.

        Args:
            gt_boxes: `[B, M, 8 or more]`, as in a batch.

        Returns:
            Each count divided by the number of frames, by a name that no other head uses.
        """
        return {}

    def losses(self, batch: Batch) -> dict[str, Tensor]:
        """Compute the losses. Training minimises their sum.

        Args:
            batch: What `forward` returned, with its `gt_boxes`.

        Returns:
            Weighted scalar terms by their names in the log.
        """
        raise NotImplementedError

    def candidates(self, batch: Batch) -> Candidates:
        """Turn the predictions into boxes, in metres and radians in the LiDAR frame.

        Args:
            batch: A batch with the predictions that `forward` added.

        Returns:
            The boxes with their class logits. A frame with fewer than the others is padded with logits of `-inf`.
        """
        raise NotImplementedError


def register(slot: str, name: str | None = None) -> Callable[[ComponentClass], ComponentClass]:
    """Make a class decorator, after which `MODEL.<slot>.NAME` can name the class.

    Args:
        slot: A key of the MODEL block, such as `BACKBONE_3D`, or one that `register_slot` added.
        name: The class's name in configs. By default it is the name of the class.

    Returns:
        The decorator.

    Raises:
        ConfigError: If there is no such slot.
    """
    if slot not in REGISTRIES:
        fix = f"register in one of {', '.join(slot_names())}, or add the slot first with `register_slot`"
        raise ConfigError(f"there is no slot named {slot}", fix=fix)
    return REGISTRIES[slot].register(name)


def keeps_forward_of(component: Component, kind: type[Component]) -> bool:
    """Whether a component runs the `forward` of `kind`, so that what `kind` promises or assumes of a tensor holds."""
    return type(component).forward is kind.forward
