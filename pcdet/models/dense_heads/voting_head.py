"""A head in which every site on an object votes for its box. The votes are averaged, and then fitted to the points."""

from collections.abc import Sequence
from typing import Literal, NamedTuple, cast

import torch
from pydantic import PositiveInt
from torch import Tensor, nn
from torch.nn import functional

from pcdet import sparse
from pcdet.config import settings as config
from pcdet.errors import ConfigError
from pcdet.models.batch import Batch
from pcdet.models.component import DenseHead, register
from pcdet.models.dense_heads.voting_losses import refinement_losses, vote_losses
from pcdet.models.layers.box_refiner import BoxRefiner, Refinement, scattered, with_residuals
from pcdet.models.layout import Layout
from pcdet.models.point_rows import PointRows
from pcdet.models.postprocess.selection import Candidates, Detections, split_by_frame, suppress, take
from pcdet.models.postprocess.settings import Fraction, NmsSettings
from pcdet.models.postprocess.tta import average_over_views, mirrored_boxes
from pcdet.models.postprocess.vote_clusters import cluster
from pcdet.models.targets import votes
from pcdet.models.targets.losses import label_boxes
from pcdet.ops.transfers import constant

_HIDDEN_CHANNELS = 64
_PRIOR_LOGIT = -3.0
_PRIOR_LOG_SIZE = 1.5  # in cells
_LEAST_CHANCE = 0.15  # of being on an object, for a site to vote
_VOTES_SHARE = 0.3  # of the first stage in a final score
_JITTER = (0.04, 0.07, 0.07, 0.06, 0.06, 0.06, 0.07)  # standard deviations of the residuals that training adds
_FLIP_SIGNS = {"x": (1, -1), "y": (-1, 1)}


class VotingPredictions(NamedTuple):
    """The first stage's results, and what the second one reads.

    Attributes:
        votes: Those of R sites.
        features: `[R, C]`: the sites' hidden features.
        points: The voxels' mean points.
        mirrored: With flip testing, the same for each mirror image.
    """

    votes: votes.Votes
    features: Tensor
    points: PointRows
    mirrored: "tuple[VotingPredictions, ...]" = ()


class _Proposals(NamedTuple):
    """The averaged votes for `[B, K]` objects. `boxes` have 7 values, and `features` those of the sites."""

    boxes: Tensor
    scores: Tensor
    support: Tensor
    features: Tensor
    is_proposal: Tensor


@register("DENSE_HEAD")
class VotingHead(DenseHead):
    """Every site on an object votes for its box (after VoteNet; Qi et al., 2019, and LaserNet; Meyer et al., 2019).

    A label teaches all the sites on its object, where a centre head learns from one, so few labels go a long way. The
    votes for each object are averaged, and a small PointNet fits that box to the points, scores it and names its class.
    Only its very last layer depends on the classes, so the rest carries over to other ones.

    It reads SparsePyramid's `pyramid_features`, and MeanVFE's `voxel_features`.
    """

    class Settings(config.Settings):
        """The keys of `VotingHead`."""

        score_thresh: Fraction = 0.1
        """A box is kept only if its score is above this."""
        nms_thresh: Fraction = 0.1
        """A box is dropped if its bird's-eye IoU with a better one, of any class, is above this."""
        max_obj_per_sample: PositiveInt = 300
        """The most boxes in a frame that are refined, and so the most detections."""
        training_boxes: PositiveInt = 32
        """How many boxes in a frame the refiner learns from. They are drawn at random, the stronger ones more often."""
        test_flips: tuple[Literal["x", "y"], ...] = ()
        """Flip testing: detections are averaged with those in the scan's mirror image along each of these axes, which
        takes one more pass for each. A flip along x negates y, so the range must be symmetric in y."""

    needs = ("pyramid_features", "voxel_features")
    selects_detections = True

    def __init__(self, settings: Settings, layout: Layout) -> None:
        super().__init__(layout)
        self.settings = settings
        linear = nn.Linear(layout.channels, _HIDDEN_CHANNELS, bias=False)
        self.hidden = sparse.SparseSequential(linear, nn.BatchNorm1d(_HIDDEN_CHANNELS), nn.ReLU())
        self.vote = nn.Linear(_HIDDEN_CHANNELS, votes.CODE_SIZE + 2)
        nn.init.constant_(self.vote.bias[3:6], _PRIOR_LOG_SIZE)
        nn.init.constant_(self.vote.bias[-2:-1], _PRIOR_LOGIT)
        self.refiner = BoxRefiner(_HIDDEN_CHANNELS, len(layout.class_names))
        self.mirrors = tuple(_FLIP_SIGNS[axis] for axis in settings.test_flips)
        for axis, signs in zip(settings.test_flips, self.mirrors, strict=True):
            negated = signs.index(-1)
            if layout.grid.point_range[negated] != -layout.grid.point_range[3 + negated]:
                problem = f"MODEL.DENSE_HEAD.TEST_FLIPS has {axis}, and the range is not symmetric in {'xy'[negated]}"
                raise ConfigError(problem, fix="remove TEST_FLIPS, or change POINT_CLOUD_RANGE")

    def forward(self, batch: Batch) -> VotingPredictions:
        """The first stage. The second is geometry, which `losses` and `decode` run outside half precision."""
        x = batch["pyramid_features"]
        full_precision = self.vote.weight.dtype
        features = self.hidden(x).features.to(full_precision)
        with torch.autocast(features.device.type, enabled=False):
            output = self.vote(features)

        sites = x.indices.long()
        cell = constant([size * self.layout.stride for size in self.layout.grid.voxel_size], like=output)
        positions = constant(self.layout.grid.point_range[:3], like=output) + (sites[:, 1:].flip(1) + 0.5) * cell
        cast_votes = votes.Votes(sites[:, 0], positions, cell, output[:, :-2], output[:, -2], output[:, -1])
        points = scattered(batch["voxel_features"].to(full_precision), batch["voxel_coords"], x.batch_size)
        return VotingPredictions(cast_votes, features, points)

    def normalisers(self, gt_boxes: Tensor) -> dict[str, Tensor]:
        """The objects in an average frame."""
        return {"voted_objects": votes.is_object(gt_boxes).sum().clamp(min=1) / len(gt_boxes)}

    def losses(self, predictions: VotingPredictions, batch: Batch) -> dict[str, Tensor]:
        """Both stages' losses, for each labelled object."""
        gt_boxes = label_boxes(batch["gt_boxes"], 7)
        sums = vote_losses(predictions.votes, gt_boxes)

        proposals = self._propose(predictions, self.settings.training_boxes)
        # On frames that it has trained on, the first stage is better than it will ever be on others.
        amounts = 1.5 * torch.rand_like(proposals.scores)[..., None] * constant(_JITTER, like=gt_boxes)
        boxes = with_residuals(proposals.boxes, amounts * torch.randn_like(proposals.boxes))
        sums |= refinement_losses(self._refine(predictions, proposals, boxes), boxes, proposals.is_proposal, gt_boxes)

        per_frame = (batch.get("loss_normalisers") or self.normalisers(gt_boxes))["voted_objects"]
        return {name: total / (per_frame * len(gt_boxes)) for name, total in sums.items()}

    def _propose(self, predictions: VotingPredictions, most: int) -> _Proposals:
        """Average the votes for each object. Only the features carry a gradient."""
        cast_votes = votes.Votes(*(values.detach() for values in predictions.votes))
        boxes = cast_votes.boxes()
        chances = cast_votes.object_logits.sigmoid()
        scores = (chances * cast_votes.iou_logits.sigmoid()).sqrt()
        frames = torch.arange(predictions.points.batch_size, device=boxes.device)
        may_vote = (cast_votes.frames == frames[:, None]) & (chances > _LEAST_CHANCE)
        clusters = cluster(boxes, scores, may_vote, cast_votes.cell, most, shuffled=self.training)

        mean = clusters.mean(torch.cat([boxes[:, :3], cast_votes.codes[:, 3:], scores[:, None]], dim=1))
        mean_boxes = votes.decode(functional.pad(mean[..., 3:-1], (3, 0)), mean[..., :3], cast_votes.cell)
        features = clusters.mean(predictions.features)
        return _Proposals(mean_boxes, mean[..., -1], clusters.support, features, clusters.is_cluster)

    def _refine(self, predictions: VotingPredictions, proposals: _Proposals, boxes: Tensor) -> Refinement:
        return self.refiner(predictions.points, boxes, proposals.support, proposals.features, predictions.votes.cell)

    def _refined_boxes(self, predictions: VotingPredictions) -> tuple[Tensor, Tensor]:
        """Boxes `[B, K, 7]`, and their scores `[B, K, classes]`, which are 0 for padding."""
        proposals = self._propose(predictions, self.settings.max_obj_per_sample)
        refinement = self._refine(predictions, proposals, proposals.boxes)
        half_turns = functional.pad(torch.pi * (refinement.flip_logits[..., None] > 0), (6, 0))
        boxes = with_residuals(proposals.boxes, refinement.residuals) + half_turns

        scores = refinement.score_logits.sigmoid() ** (1 - _VOTES_SHARE) * proposals.scores**_VOTES_SHARE
        scores = (scores[..., None] * refinement.class_logits.softmax(2)).clamp(1e-6, 1 - 1e-6)
        return boxes, scores.where(proposals.is_proposal[..., None], 0)

    def merge_mirrored(self, own: VotingPredictions, mirrored: Sequence[VotingPredictions]) -> VotingPredictions:
        """Each image goes through the refiner too, so `candidates` does the averaging."""
        return own._replace(mirrored=tuple(mirrored))

    def candidates(self, predictions: VotingPredictions) -> Candidates:
        """The refined boxes, of which a few may still overlap."""
        boxes, scores = self._refined_boxes(predictions)
        if predictions.mirrored:
            views = [(boxes, scores)]
            for signs, image in zip(self.mirrors, predictions.mirrored, strict=True):
                image_boxes, image_scores = self._refined_boxes(image)
                views.append((mirrored_boxes(image_boxes, signs), image_scores))
            boxes, scores = average_over_views(views)
        return Candidates(boxes, scores.logit().masked_fill(predictions.votes.object_logits.isnan().any(), torch.nan))

    def decode(self, predictions: VotingPredictions) -> list[Detections]:
        """Each frame's detections, best first."""
        boxes, logits = self.candidates(predictions)
        best_logits, classes = logits.max(2)
        scores = best_logits.sigmoid()
        most = self.settings.max_obj_per_sample
        nms = NmsSettings.model_validate({"NMS_THRESH": self.settings.nms_thresh, "NMS_POST_MAXSIZE": most})
        kept = suppress(boxes, best_logits, scores > self.settings.score_thresh, nms)
        fields = {"pred_boxes": boxes, "pred_scores": scores, "pred_labels": classes + 1}
        fields = {name: take(values, kept.rows) for name, values in fields.items()}
        return cast(list[Detections], split_by_frame(fields, kept.is_chosen, logits.isnan().any()))
