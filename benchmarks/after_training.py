"""Scores finished runs of `benchmarks.quick_car` in other ways, which need no further training.

    python -m benchmarks.after_training OUTPUT_DIR/recipe_*

The figure is Car 3D AP (moderate, R40) on the validation frames.
"""

import argparse
import statistics
import tempfile
from pathlib import Path
from typing import Any
from unittest import mock

import torch

from pcdet.evaluation.benchmarks import build_scorer
from pcdet.inference import Predictor
from pcdet.io.checkpoints import read_checkpoint
from pcdet.models.dense_heads import voting_head
from pcdet.structures import Boxes

_AVERAGED_EPOCHS = 3


def score(predictor: Predictor) -> float:
    """On the validation frames of the predictor's config."""
    source = predictor.experiment.source(training=False)
    found = [Boxes.of(predictor.detect(source.load(index).points, None, None)) for index in range(len(source))]
    with tempfile.TemporaryDirectory() as folder:
        return build_scorer(source, None, {}).score(found, Path(folder)).plain_metrics()["Car_3d/moderate_R40"]


def score_without_flips(predictor: Predictor) -> float:
    """With one pass through the network."""
    with mock.patch.object(predictor.model.dense_head, "mirrors", ()):
        return score(predictor)


def score_without_ious(predictor: Predictor) -> float:
    """Rank the same refined boxes by their sites' chance of being on an object, and by neither stage's IoU."""

    def sure_of_every_iou(_head: Any, _batch: Any, predictions: voting_head.VotingPredictions) -> Any:
        certain = torch.full_like(predictions.votes.iou_logits, 20)
        return predictions._replace(votes=predictions.votes._replace(iou_logits=certain))

    with (
        predictor.model.get_submodule("dense_head").register_forward_hook(sure_of_every_iou),
        mock.patch.object(voting_head, "_VOTES_SHARE", 1),
    ):
        return score(predictor)


def scores_of(run: Path) -> dict[str, float]:
    """Each way's figure for one run."""
    epochs = sorted(run.glob("ckpt/checkpoint_epoch_*.pth"), key=lambda path: int(path.stem.split("_")[-1]))
    predictor = Predictor.from_checkpoint(epochs[-1])
    scores = {
        "as trained": score(predictor),
        "no flip testing": score_without_flips(predictor),
        "no IoU in the score": score_without_ious(predictor),
    }
    states = [read_checkpoint(path)["model_state"] for path in epochs[-_AVERAGED_EPOCHS:]]
    predictor.model.load_state_dict({key: sum(state[key] for state in states) / len(states) for key in states[0]})
    return scores | {"averaged weights": score(predictor)}


def main() -> None:
    """Print each way's mean over the runs."""
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("runs", type=Path, nargs="+")
    runs = [scores_of(run) for run in parser.parse_args().runs]
    for way in runs[0]:
        each = ", ".join(f"{scores[way]:.1f}" for scores in runs)
        print(f"{way}: {statistics.fmean(scores[way] for scores in runs):.1f} ({each})")


if __name__ == "__main__":
    main()
