"""Tables of boxes as text, as in OpenPCDet's custom data set."""

from collections.abc import Sequence

from pcdet.datasets.label_formats.base import LabelFile, LabelFormat, register_label_format
from pcdet.datasets.label_formats.kitti import has_kitti_lines
from pcdet.io.labels.boxes import Label, as_labels
from pcdet.io.labels.text import format_text_labels, read_text_labels


@register_label_format("text")
class TextFormat(LabelFormat):
    """`x y z dx dy dz heading name` on each line, or any columns under a header."""

    suffixes = (".txt", ".csv")

    def recognises(self, file: LabelFile) -> bool:
        return not has_kitti_lines(file.path)

    def read(self, file: LabelFile) -> list[Label]:
        return read_text_labels(file.path).as_list()

    def write(self, labels: Sequence[Label], file: LabelFile) -> str:
        return format_text_labels(as_labels(labels, file.path))
