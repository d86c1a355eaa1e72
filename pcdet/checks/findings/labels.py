"""Checks of the labels: whether their names are the classes', and their boxes hold their objects' points."""

import difflib
from collections import Counter
from collections.abc import Iterator, Sequence

from pcdet.checks.findings.finding import Finding
from pcdet.checks.label_conventions import MEANINGS, better_convention, changed_flags
from pcdet.checks.survey import ScanFacts, Survey
from pcdet.config.yaml_format import format_value
from pcdet.datasets import DataSettings
from pcdet.errors import counted, first_few
from pcdet.io.labels.boxes import name_key

FEW_FRAMES = 10

_LISTED_NAMES = 8
_MISSPELLING_SIMILARITY = 0.8  # from 0 to 1, by difflib's measure
_USUAL_EMPTY_SHARE = 0.1  # of the boxes; objects that are hidden or far away get no points
_BOXES_TO_JUDGE_A_FRAME = 4  # if a frame has this many and all are empty, its labels are another scan's


def doubts(train: Survey) -> Iterator[Finding]:
    """What the files leave open, and the config does not settle."""
    for doubt in train.source.doubts:
        yield Finding("unsettled", serious=True, text=f"{doubt.path}: {doubt.problem}", fix=doubt.fix or "")


def few_frames(train: Survey) -> Iterator[Finding]:
    """So few frames train, but what their AP says is mostly chance."""
    count = len(train.source)
    if count < FEW_FRAMES:
        text = f"only {counted(count, 'frame')} to train on: enough to try things out, but AP will say little"
        yield Finding("few_frames", serious=False, text=text)


def unknown_names(surveys: Sequence[Survey]) -> Iterator[Finding]:
    """Labels that are of no class. In a published data set that is on purpose, unless one looks like a misspelling."""
    source = surveys[0].source
    class_names = source.class_names
    counts = Counter[str]()
    for survey in surveys:
        counts.update(survey.labels.names.tolist())
    ignored = {name_key(name) for name in source.settings.label_settings.ignore}
    unknown = [name for name, _ in counts.most_common() if name not in class_names and name_key(name) not in ignored]
    if not unknown:
        return

    misspellings = _similar_classes(unknown, class_names)
    fix = ""
    if source.settings.has_conventions:
        rename = format_value(misspellings or {unknown[0]: class_names[0]})
        ignore = format_value(unknown[:_LISTED_NAMES])
        fix = f"add them to CLASS_NAMES; or in DATA_CONFIG.LABELS set RENAME: {rename}, or IGNORE: {ignore}"
    elif misspellings or not source.curated:
        fix = "add them to CLASS_NAMES, or spell them as the labels do"
    listed = first_few([f"{name} ({counts[name]})" for name in unknown], _LISTED_NAMES)
    text = f"names that match no class, and so count as background: {listed}"
    yield Finding("unknown_names", serious=bool(fix), text=text, fix=fix)


def _similar_classes(names: Sequence[str], class_names: Sequence[str]) -> dict[str, str]:
    """For each of the names that is nearly a class's, that class."""
    classes_by_key = {name_key(name): name for name in class_names}
    similar = {}
    for name in names:
        matches = difflib.get_close_matches(name_key(name), classes_by_key, n=1, cutoff=_MISSPELLING_SIMILARITY)
        if matches:
            similar[name] = classes_by_key[matches[0]]
    return similar


def unlabelled_classes(train: Survey) -> Iterator[Finding]:
    """Classes that the model would never be shown."""
    source = train.source
    if not train.has_all_labels:
        return
    unlabelled = [name for name in source.class_names if not (train.labels.names == name).any()]
    if unlabelled:
        text = f"classes with no label in {source.split}: {first_few(unlabelled, _LISTED_NAMES)}"
        fix = "take them out of CLASS_NAMES, or spell them as the labels do"
        yield Finding("unlabelled_classes", serious=True, text=text, fix=fix)


def unvalidated_classes(surveys: Sequence[Survey]) -> Iterator[Finding]:
    """Classes that are trained but never scored. If that is all of them, no checkpoint can be chosen."""
    if len(surveys) < 2 or not surveys[1].source.labelled or not surveys[1].has_all_labels:
        return
    train, test = surveys
    trained = [name for name in train.source.class_names if (train.labels.names == name).any()]
    missing = [name for name in trained if not (test.labels.names == name).any()]
    if not missing:
        return
    serious = missing == trained and len(train.source) >= FEW_FRAMES
    text = f"classes with no label in {test.source.split}, and so with no AP: {first_few(missing, _LISTED_NAMES)}"
    fix = f"move some frames that have them to {test.source.split}"
    yield Finding("unvalidated_classes", serious=serious, text=text, fix=fix)


def wrong_convention(scans: Sequence[ScanFacts], settings: DataSettings) -> Iterator[Finding]:
    """Labels that would hold more points if they were read another way. Each flag to change is one finding."""
    counts = [scan.convention_counts for scan in scans if scan.convention_counts is not None]
    better = better_convention(counts, settings.label_settings)
    if better is None:
        return

    changes = changed_flags(settings.label_settings, better.convention)
    fix = "correct the labels"
    if settings.has_conventions:
        fix = f"in DATA_CONFIG.LABELS set {format_value(changes)}"
    for key, is_set in changes.items():
        meaning = MEANINGS[key]
        if not is_set:
            meaning = f"it is not so that {meaning}"
        text = (
            f"the labels fit the points better if {meaning}: "
            f"{better.num_boxes} boxes then hold {better.fit:.0%} of their points, against {better.fit_before:.0%} now"
        )
        yield Finding(key.lower(), serious=True, text=text, fix=fix)


def boxes_without_points(scans: Sequence[ScanFacts]) -> Iterator[Finding]:
    """Empty boxes. A few are a note; many, or all of one frame's, mean that labels and scans do not belong together."""
    by_location = {scan.location: scan for scan in scans}  # a frame that is in both splits counts once
    num_boxes = 0
    empty_counts = Counter[str]()
    has_an_empty_frame = False
    for scan in by_location.values():
        is_empty = scan.gt_boxes.num_points == 0
        num_boxes += len(is_empty)
        if is_empty.any():
            empty_counts[scan.frame_id] += int(is_empty.sum())
        if is_empty.all() and len(is_empty) >= _BOXES_TO_JUDGE_A_FRAME:
            has_an_empty_frame = True

    num_empty = empty_counts.total()
    if num_empty == 0:
        return
    yield Finding(
        "boxes_without_points",
        serious=has_an_empty_frame or num_empty > _USUAL_EMPTY_SHARE * num_boxes + 1,
        text=f"{num_empty} of {num_boxes} boxes are without points",
        fix="check that labels and scans belong together, in the same frame and unit; remove boxes of hidden objects",
        frames=[frame_id for frame_id, _ in empty_counts.most_common()],
    )
