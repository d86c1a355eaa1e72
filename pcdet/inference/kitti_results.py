"""Detections in the KITTI benchmark's terms."""

import pickle
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from pcdet.datasets.kitti import KittiSource
from pcdet.errors import PcdetError
from pcdet.evaluation import KittiReport, evaluate_kitti
from pcdet.io.atomic import write_bytes
from pcdet.io.kitti_labels import NO_OBJECTS, KittiObjects, format_objects
from pcdet.models import Detections


def save_results(
    source: KittiSource, detections: Sequence[Detections], class_names: Sequence[str], folder: Path
) -> list[KittiObjects]:
    """Write `result.pkl`, and the text files that the benchmark's server takes. Returns what they hold."""
    results, records = [], []
    for frame, found in zip(source.infos, detections, strict=True):
        boxes, names = found["pred_boxes"].numpy(), np.array(class_names)[found["pred_labels"].numpy() - 1]
        results.append(frame.camera.objects(boxes, names, found["pred_scores"].numpy()))
        records.append(results[-1].fields() | {"boxes_lidar": boxes, "frame_id": frame.frame_id})
    write_bytes(folder / "result.pkl", pickle.dumps(records, protocol=4))
    texts = folder / "final_result" / "data"
    try:
        texts.mkdir(parents=True, exist_ok=True)
        for frame_id, objects in zip(source.frame_ids, results, strict=True):
            (texts / f"{frame_id}.txt").write_bytes(format_objects(objects, scored=True).encode())
    except OSError as error:
        raise PcdetError(
            f"cannot write the results ({error.strerror})", path=texts, fix="free some disk space"
        ) from error
    return results


def score_results(source: KittiSource, results: Sequence[KittiObjects], class_names: Sequence[str]) -> KittiReport:
    return evaluate_kitti([frame.objects or NO_OBJECTS for frame in source.infos], results, class_names)
