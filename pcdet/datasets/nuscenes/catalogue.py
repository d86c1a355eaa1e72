"""All that pcdet keeps of the tables: the infos, and the labels as the metric needs them."""

from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from pcdet.datasets.cache.store import prepared, read_arrays, write_arrays
from pcdet.datasets.nuscenes.infos import Infos
from pcdet.datasets.nuscenes.tables import NAMES, Tables
from pcdet.errors import DataError
from pcdet.io.nuscenes_boxes import GlobalBoxes
from pcdet.structures.geometry import Array


@dataclass(frozen=True)
class Catalogue:
    infos: Infos
    labels: GlobalBoxes
    scenes: Array  # [F] str: each sample's scene name
    ego_positions: Array  # [F, 3] metres, in the global frame

    def rows_of(self, tokens: list[str], wanted_by: Path) -> Array:
        position = {token: row for row, token in enumerate(self.infos.tokens.tolist())}
        if unknown := [token for token in tokens if token not in position]:
            problem = f"{len(unknown)} samples, such as {unknown[0]:.64}, are not in the tables"
            raise DataError(problem, path=wanted_by, fix="use the tables of the same version")
        return np.array([position[token] for token in tokens], int)

    def labels_of(self, rows: Array) -> GlobalBoxes:
        """Numbered by position in `rows`."""
        position = np.full(len(self.scenes), -1)
        position[rows] = np.arange(len(rows))
        return replace(self.labels, samples=position[self.labels.samples])[position[self.labels.samples] >= 0]


def find_tables(root: Path, version: str) -> Path:
    """Under OpenPCDet's layout, the download's own, or Lyft's."""
    tried = [root / version / version, root / version, root / version / "data", root]
    if found := next((folder for folder in tried if (folder / "sample.json").is_file()), None):
        return found
    fix = "unpack the metadata there, or correct DATA_CONFIG.VERSION (data/README.md has the layout)"
    raise DataError("the tables are missing", path=tried[0] / "sample.json", fix=fix)


def read_catalogue(tables: Path, sweeps: int) -> Catalogue:
    def make(target: Path) -> None:
        own = Tables(tables)
        write_arrays(target, **vars(own.infos(sweeps)), scenes=own.scenes, ego_positions=own.ego_positions)
        write_arrays(target / "labels", **vars(own.labels))

    files = [tables / f"{name}.json" for name in NAMES]
    folder = prepared(tables.parent, f"{tables.name}_{sweeps}sweeps", sweeps, files, make)
    labels = GlobalBoxes(**read_arrays(folder / "labels", GlobalBoxes))
    return Catalogue(Infos.read(folder), labels, **read_arrays(folder, Catalogue, but=("infos", "labels")))
