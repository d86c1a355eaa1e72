"""All that pcdet keeps of the tables: the infos for training, and the labels as the metric needs them."""

from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from pcdet.datasets.cache.store import prepared, read_arrays, write_arrays
from pcdet.datasets.nuscenes.infos import Infos
from pcdet.datasets.nuscenes.tables import TABLE_NAMES, Tables
from pcdet.errors import DataError
from pcdet.io.nuscenes_boxes import GlobalBoxes
from pcdet.structures.geometry import Array


@dataclass(frozen=True)
class Catalogue:
    """All F samples of one version of the tables, whatever their split.

    Attributes:
        infos: Their scans, poses and boxes in the LiDAR frame.
        labels: Their annotations in the global frame, with attributes and bicycle racks.
        scenes: `[F]` the name of each sample's scene.
        ego_positions: `[F, 3]` the car's position in the global frame, in metres.
    """

    infos: Infos
    labels: GlobalBoxes
    scenes: Array
    ego_positions: Array

    def rows_of(self, tokens: list[str], wanted_by: Path) -> Array:
        """Return the rows `[K]` of the samples with these tokens.

        Raises:
            DataError: If a token is unknown. It names the file `wanted_by`.
        """
        row_of = {token: row for row, token in enumerate(self.infos.tokens.tolist())}
        unknown = [token for token in tokens if token not in row_of]
        if unknown:
            problem = f"{len(unknown)} samples, such as {unknown[0]:.64}, are not in the tables"
            raise DataError(problem, path=wanted_by, fix="use the tables of the same version")
        return np.array([row_of[token] for token in tokens], int)

    def labels_of(self, rows: Array) -> GlobalBoxes:
        """Return the labels of some samples, which are numbered by their position in `rows`."""
        position_of_row = np.full(len(self.scenes), -1)
        position_of_row[rows] = np.arange(len(rows))
        positions = position_of_row[self.labels.samples]
        return replace(self.labels, samples=positions)[positions >= 0]


def find_tables(root: Path, version: str) -> Path:
    """Return the folder of JSON tables, under OpenPCDet's layout, the download's own, or Lyft's.

    Raises:
        DataError: If there is none.
    """
    candidates = [root / version / version, root / version, root / version / "data", root]
    for folder in candidates:
        if (folder / "sample.json").is_file():
            return folder
    fix = "unpack the metadata there, or correct DATA_CONFIG.VERSION (data/README.md has the layout)"
    raise DataError("the tables are missing", path=candidates[0] / "sample.json", fix=fix)


def read_catalogue(tables: Path, sweeps: int) -> Catalogue:
    """Open the catalogue of a folder of tables, with `sweeps` scans for each sample. It is prepared if need be."""

    def make(target: Path) -> None:
        content = Tables(tables)
        infos = content.infos(sweeps)
        write_arrays(target, **vars(infos), scenes=content.scenes, ego_positions=content.ego_positions)
        write_arrays(target / "labels", **vars(content.labels))

    inputs = [tables / f"{name}.json" for name in TABLE_NAMES]
    folder = prepared(tables.parent, f"{tables.name}_{sweeps}sweeps", sweeps, inputs, make)
    labels = GlobalBoxes(**read_arrays(folder / "labels", GlobalBoxes))
    arrays = read_arrays(folder, Catalogue, without=("infos", "labels"))
    return Catalogue(Infos.read(folder), labels, **arrays)
