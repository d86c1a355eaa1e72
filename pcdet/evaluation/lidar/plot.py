"""A picture of precision against recall."""

from pathlib import Path

from pcdet.evaluation.lidar.report import LidarReport
from pcdet.io.atomic import atomic_write

_TITLES = {"bev": "by overlap from above", "3d": "by 3D overlap", "distance": "by distance between centres"}


def draw_curves(report: LidarReport, path: Path) -> None:
    """Write a PNG with a panel for each kind of matching. A dot marks the score with the best F1."""
    from matplotlib.figure import Figure  # slow to import

    figure = Figure(figsize=(13, 4.4))
    figure.subplots_adjust(left=0.05, right=0.99, wspace=0.15)
    panels = figure.subplots(1, len(_TITLES))
    for axes, (kind, title) in zip(panels, _TITLES.items(), strict=True):
        lines = []
        captions = []
        for curve in report.whole(kind):
            marked_steps = []
            if curve.best_step is not None:
                marked_steps.append(curve.best_step)
            lines += axes.plot(curve.recall, curve.precision, "-o", markevery=marked_steps)
            captions.append(f"{curve.name} ({curve.threshold:g}): {curve.average_precision:.1f}")
        axes.set(xlim=(0, 1.01), ylim=(0, 1.01), xlabel="recall", ylabel="precision", title=title)
        legend = axes.legend(lines, captions, loc="lower left", fontsize=8)
        for text in legend.get_texts():
            text.set_parse_math(False)  # a class name may hold dollar signs
    with atomic_write(path) as file:
        figure.savefig(file, format="png", dpi=90)
