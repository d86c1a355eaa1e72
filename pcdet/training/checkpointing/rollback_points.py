"""The checkpoints that a run goes back to if it diverges."""

from pathlib import Path
from typing import Any

from pcdet.io.atomic import PARTIAL_SUFFIX
from pcdet.io.checkpoints import write_checkpoint
from pcdet.training.step_schedule import Place


class RollbackPoints:
    """At most two files in `folder`: the newest that has proved healthy, and one that has yet to.

    They are copies, because the ordinary checkpoints may all be rotated out while a run is diverging.
    """

    def __init__(self, folder: Path) -> None:
        self._folder = folder

    def up_to(self, healthy: Place) -> dict[Place, Path]:
        """Those that have proved healthy, oldest first."""
        return {place: path for place, path in self._points() if place <= healthy}

    def offer(self, content: dict[str, Any], healthy: Place | None) -> None:
        """Keep this checkpoint, unless another is still proving itself. `healthy` is how far the proof goes."""
        proven = []
        if healthy is not None:
            proven = list(self.up_to(healthy).values())
        for outdated in proven[:-1]:
            outdated.unlink()
        has_unproven = any(path not in proven for _, path in self._points())
        if not has_unproven:
            write_checkpoint(self._folder / f"rollback_{content['epoch']}_{content['position']}.pth", content)

    def remove(self, after: Place | None = None) -> None:
        """Remove those beyond `after`, or all; and any that a killed process left half written."""
        paths = [path for place, path in self._points() if after is None or place > after]
        paths += self._folder.glob(f".rollback_*{PARTIAL_SUFFIX}")
        for path in paths:
            path.unlink(missing_ok=True)

    def _points(self) -> list[tuple[Place, Path]]:
        """Oldest first."""
        points = []
        for path in self._folder.glob("rollback_*_*.pth"):
            _, epoch, position = path.stem.split("_")
            place = (int(epoch), int(position))
            points.append((place, path))
        return sorted(points)
