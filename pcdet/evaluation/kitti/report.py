"""The results of the KITTI metric, as figures and as a table."""

from dataclasses import dataclass

from pcdet.evaluation.kitti.matching import RECALL_STEPS
from pcdet.structures.geometry import Array

LEVELS = ("easy", "moderate", "hard")


@dataclass(frozen=True)
class Row:
    """One class's precision curves, for one kind of overlap at one threshold.

    Attributes:
        name: The class.
        kind: `3d`, `bev` or `image`; or `aos`, where each true positive is weighted by its orientation similarity.
        min_overlap: The IoU that a match must exceed.
        loose: Whether that is the looser threshold, which is reported beside the official one.
        precision: `[3 levels, 41 recalls]`, from 0 to 1, at recalls of 0, 1/40 and so on.
    """

    name: str
    kind: str
    min_overlap: float
    loose: bool
    precision: Array

    def averages(self) -> dict[str, Array]:
        """The AP of each level, from 0 to 100: `R40` over the recalls above 0, and `R11` over 0, 0.1 and so on."""
        return {
            "R40": 100 * self.precision[:, 1:].mean(1),
            "R11": 100 * self.precision[:, ::4].mean(1),
        }


@dataclass(frozen=True)
class KittiReport:
    """What `evaluate_kitti` returns. `str(report)` is the table.

    Attributes:
        rows: The precision curves, for each class, kind of overlap and threshold.
        label_counts: For each class, how many labels count as easy, as moderate and as hard.
    """

    rows: list[Row]
    label_counts: dict[str, list[int]]

    def metrics(self) -> dict[str, float]:
        """Give every AP under a flat key.

        Returns:
            APs from 0 to 100, under keys like `Car_3d/moderate_R40`, `Car_3d/moderate_R11` and
            `Car_3d_loose/moderate_R40`.
        """
        metrics = {}
        for row in self.rows:
            prefix = f"{row.name}_{row.kind}"
            if row.loose:
                prefix += "_loose"
            for recalls, level_aps in row.averages().items():
                for level, ap in zip(LEVELS, level_aps, strict=True):
                    metrics[f"{prefix}/{level}_{recalls}"] = float(ap)
        return metrics

    def __str__(self) -> str:
        levels = "".join(f"{level:>10}" for level in LEVELS)
        lines = [
            f"{'':26}{'AP at 40 recalls':>30}{'AP at 11 recalls':>33}",
            f"{'IoU':>26}{levels}   {levels}",
        ]
        lines += [_format_row(row) for row in self._distinct_rows()]
        for name, counts in self.label_counts.items():
            if min(counts) <= RECALL_STEPS:
                listed = "/".join(str(count) for count in counts)
                lines.append(
                    f"Note: {name} has only {listed} easy/moderate/hard labels. "
                    "With fewer than 41, even a perfect detector scores under 100."
                )
        return "\n".join(lines)

    def _distinct_rows(self) -> list[Row]:
        """All rows but the loose ones whose threshold is the official one."""
        official = {(row.name, row.kind, row.min_overlap) for row in self.rows if not row.loose}
        return [row for row in self.rows if not row.loose or (row.name, row.kind, row.min_overlap) not in official]


def _format_row(row: Row) -> str:
    columns = []
    for level_aps in row.averages().values():
        columns.append("".join(f"{ap:10.2f}" for ap in level_aps))
    return f"{row.name:15}{row.kind:6}{row.min_overlap:5.2f}" + "   ".join(columns)
