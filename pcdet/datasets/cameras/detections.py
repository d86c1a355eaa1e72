"""A COCO file of 2D detections, packed into a few arrays that all loader workers share."""

import json
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from pcdet.console import log
from pcdet.datasets.cache.store import prepared, read_arrays, write_arrays
from pcdet.datasets.cameras.settings import VirtualPointSettings, file_for_mode
from pcdet.errors import DataError, first_few
from pcdet.io.coco import CocoFile, decode_mask, read_coco
from pcdet.io.documents import expecting
from pcdet.io.labels.boxes import name_key
from pcdet.structures import Detection2D
from pcdet.structures.geometry import Array


@dataclass(frozen=True)
class _Packed:
    """N objects, sorted by their I images. Each field is stored as a file of its name.

    Attributes:
        keys: `[I]` the `_key` of each image's name, sorted.
        sizes: `[I, 2]` width and height, or zeros.
        starts: `[I + 1]` each image's first object.
        category_names: `[C]`.
        categories: `[N]` rows of those.
        boxes: `[N, 4]` left, top, right and bottom.
        scores: `[N]`, NaN for a label.
        masks: uint8: all segmentations as JSON, one after the other.
        mask_starts: `[N + 1]` where each begins.
    """

    keys: Array
    sizes: Array
    starts: Array
    category_names: Array
    categories: Array
    boxes: Array
    scores: Array
    masks: Array
    mask_starts: Array


class DetectionIndex:
    """Looks up the 2D detections in an image, by the image's file.

    A `file_name` fits an image whose path ends in it. So does one that ends in the image's path under the data folder,
    as an absolute path from another machine does.

    Args:
        root: The data folder.
        settings: Names the file.
        training: Whether it is that of the training frames.
        class_names: The classes to detect. Detections of other categories are left out.

    Attributes:
        path: The COCO file.
        has_labels: Whether some objects have no score, and so are labels and not a detector's results.

    Raises:
        DataError: If the file is missing or malformed, or none of its objects is of a class.
    """

    def __init__(self, root: Path, settings: VirtualPointSettings, training: bool, class_names: Sequence[str]) -> None:
        self._root = root
        self._least_score = settings.score_thresh
        self.path = root / Path(str(file_for_mode(settings.detections_2d, training))).expanduser()
        files = [self.path]
        if image_list := file_for_mode(settings.image_list, training):
            files.append(root / Path(image_list).expanduser())

        def make(target: Path) -> None:
            write_arrays(target, **vars(_pack(read_coco(*files))))

        recipe = [str(file) for file in files]
        folder = prepared(root, f"detections_{self.path.stem}", recipe, files, make, in_place=False)
        self._packed = _Packed(**read_arrays(folder, _Packed))
        self.has_labels = bool(np.isnan(self._packed.scores).any())
        self._classes = self._match_categories(settings.rename, class_names)

    def in_image(self, image: Path, width: int, height: int) -> list[Detection2D]:
        """The detections in an image of that size, in the file's order. An image that is not listed has none.

        Raises:
            DataError: If the file gives the image another size, or a mask is malformed.
        """
        packed = self._packed
        row = self.row_of(image)
        if row is None:
            return []
        if packed.sizes[row].all() and packed.sizes[row].tolist() != [width, height]:
            listed = " x ".join(map(str, packed.sizes[row]))
            problem = f"{image.name} is listed with {listed} pixels, but has {width} x {height}"
            raise DataError(problem, path=self.path, fix="give the detections in the stored image's pixels")

        detections = []
        for number in range(packed.starts[row], packed.starts[row + 1]):
            name = self._classes[packed.categories[number]]
            score = float(np.nan_to_num(packed.scores[number], nan=1))
            if name is not None and score >= self._least_score:
                mask = self._mask(number, width, height)
                detections.append(Detection2D(name, score, tuple(packed.boxes[number].tolist()), mask))
        return detections

    def row_of(self, image: Path) -> int | None:
        """The position of an image among those that are listed, or None."""
        keys = self._packed.keys
        for first in range(len(image.parts)):
            key = _key(Path(*image.parts[first:]).as_posix())
            row = int(keys.searchsorted(key))
            if row < len(keys) and keys[row] == key:
                return row
        if not image.is_relative_to(self._root):
            return None
        ending = _key(f"/{image.relative_to(self._root).as_posix()}")
        row = int(keys.searchsorted(ending))
        if sum(key.startswith(ending) for key in keys[row : row + 2]) == 1:
            return row
        return None

    def check_images(self, images: Iterable[Path]) -> None:
        """Warn of the images that are not listed.

        Raises:
            DataError: If none is, or one name fits two of them.
        """
        listed: dict[int, Path] = {}
        unlisted = []
        for image in dict.fromkeys(images):
            row = self.row_of(image)
            if row is None:
                unlisted.append(image)
            elif listed.setdefault(row, image) != image:
                problem = f"one file_name fits both {listed[row]} and {image}"
                raise DataError(problem, path=self.path, fix="give each image's path under the data folder")
        if unlisted and not listed:
            problem = f"it lists none of the frames' images, such as {unlisted[0]}"
            raise DataError(problem, path=self.path, fix="make each file_name the image's path under the data folder")
        if unlisted:
            log.warning(
                f"{self.path} lacks {len(unlisted):,} images, which get no detections: {first_few(unlisted, 2)}"
            )

    def _mask(self, number: int, width: int, height: int) -> Array | None:
        start, end = self._packed.mask_starts[number : number + 2]
        segmentation = json.loads(self._packed.masks[start:end].tobytes())
        if segmentation is None:
            return None
        with expecting("a COCO file", self.path):
            return decode_mask(segmentation, width, height)

    def _match_categories(self, rename: Mapping[str, str], class_names: Sequence[str]) -> list[str | None]:
        """Each category's class, or None."""
        renamed = {name_key(old): new for old, new in rename.items()}
        spellings = {name_key(name): name for name in class_names}
        categories = self._packed.category_names.tolist()
        classes = [spellings.get(name_key(renamed.get(name_key(name), name))) for name in categories]

        counts = np.bincount(self._packed.categories, minlength=len(categories))
        left_out = [row for row in counts.argsort()[::-1] if classes[row] is None]
        listed = first_few([f"{categories[row]} ({counts[row]:,})" for row in left_out], 8)
        fix = "map them to classes with DATA_CONFIG.VIRTUAL_POINTS.RENAME"
        if left_out and not any(classes):
            raise DataError(f"no category is one of CLASS_NAMES; it has {listed}", path=self.path, fix=fix)
        if left_out:
            log.warning(f"{self.path}: these categories are no class, and are left out: {listed}\n  fix: {fix}")
        return classes


def _key(file_name: str) -> bytes:
    """Back to front, so that names with the same ending are sorted side by side."""
    return file_name.encode(errors="replace")[::-1]


def _pack(coco: CocoFile) -> _Packed:
    keys = np.array([_key(name) for name in coco.file_names], bytes)
    by_key = keys.argsort()
    image_rows = by_key.argsort()[coco.images]
    order = image_rows.argsort(kind="stable")
    category_names, categories = np.unique(coco.names[order], return_inverse=True)
    masks = [json.dumps(coco.segmentations[number]).encode() for number in order]
    return _Packed(
        keys=keys[by_key],
        sizes=coco.sizes[by_key],
        starts=image_rows[order].searchsorted(np.arange(len(keys) + 1)),
        category_names=category_names,
        categories=categories,
        boxes=coco.boxes[order],
        scores=coco.scores[order],
        masks=np.frombuffer(b"".join(masks), np.uint8),
        mask_starts=np.cumsum([0, *map(len, masks)]),
    )
