"""Chooses the classes to train on from the names in the labels."""

from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from pcdet.autoconfig.scan_sample import labels_of
from pcdet.console import log
from pcdet.datasets.custom.project import Frame, Project
from pcdet.errors import DataError, first_few
from pcdet.io.labels.boxes import name_key


@dataclass(frozen=True)
class Classes:
    """The names in a folder's labels. Those that differ only in letter case or spacing are one name.

    Attributes:
        spellings: The commonest spelling of every name, by its `name_key`.
        counts: The chosen classes, each with its number of training labels.
        totals: The same with their numbers in all frames.
    """

    spellings: dict[str, str]
    counts: dict[str, int]
    totals: dict[str, int]

    def spell(self, name: str) -> str:
        """The commonest spelling of a label's name."""
        return self.spellings[name_key(name)]

    @property
    def ignored(self) -> list[str]:
        """The names that are no class."""
        return [name for name in self.spellings.values() if name not in self.counts]


def choose_classes(project: Project, training_frames: Sequence[Frame], wanted: Sequence[str] | None) -> Classes:
    """Take the `wanted` classes in their order, or else every name in the training frames, the commonest first.

    Raises:
        DataError: If the training frames have no label of a wanted class, or none at all.
    """
    spellings: dict[str, str] = {}
    for name, _ in Counter(_label_names(project.labelled)).most_common():
        spellings.setdefault(name_key(name), name)
    training_names = [spellings[name_key(name)] for name in _label_names(training_frames)]
    counts = dict(Counter(training_names).most_common())

    totals = Counter(spellings[name_key(name)] for name in _label_names(project.labelled))

    if wanted:
        chosen = {}
        for name in wanted:
            spelling = spellings.get(name_key(name))
            if spelling is None or spelling not in counts:
                fix = f"choose from {first_few(list(counts), 20)}"
                raise DataError(f"no training label is a {name}", path=project.root, fix=fix)
            chosen[spelling] = counts[spelling]
        return Classes(spellings, chosen, {name: totals[name] for name in chosen})

    if not counts:
        raise DataError("the training frames have no labels", path=project.root, fix="label more frames")
    classes = Classes(spellings, counts, {name: totals[name] for name in counts})
    if classes.ignored:
        log.warning(f"Left out, because only held-out frames have them: {first_few(classes.ignored, 8)}")
    return classes


def _label_names(frames: Iterable[Frame]) -> list[str]:
    names = []
    for frame in frames:
        names += labels_of(frame).names.tolist()
    return names
