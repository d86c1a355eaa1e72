"""Precision against recall."""

from pathlib import Path

from pcdet.evaluation import LidarReport
from pcdet.io.atomic import atomic_write

_TITLES = {"bev": "by overlap from above", "3d": "by 3D overlap", "distance": "by distance between centres"}


def draw_curves(report: LidarReport, path: Path) -> None:
    """A dot marks the score with the best F1."""
    from matplotlib.figure import Figure  # slow to import

    figure = Figure(figsize=(13, 4.4))
    figure.subplots_adjust(left=0.05, right=0.99, wspace=0.15)
    for axes, (kind, title) in zip(figure.subplots(1, len(_TITLES)), _TITLES.items(), strict=True):
        lines, names = [], []
        for curve in report.whole(kind):
            step = curve.best_step
            lines += axes.plot(curve.recall, curve.precision, "-o", markevery=[] if step is None else [step])
            names.append(f"{curve.name} ({curve.threshold:g}): {curve.average_precision:.1f}")
        axes.set(xlim=(0, 1.01), ylim=(0, 1.01), xlabel="recall", ylabel="precision", title=title)
        for text in axes.legend(lines, names, loc="lower left", fontsize=8).get_texts():
            text.set_parse_math(False)
    with atomic_write(path) as file:
        figure.savefig(file, format="png", dpi=90)
