"""The parts of Waymo's protobuf messages that pcdet reads and writes. protobuf passes over all other fields.

They are declared here and not generated, so that no compiler is needed, and any version of protobuf will do.
"""

from functools import cache
from typing import Any

CLASSES = ("unknown", "Vehicle", "Pedestrian", "Sign", "Cyclist")  # by a label's `type`

# For each message, its fields by number: a name and a type, with a star if the field is repeated.
_MESSAGES = {
    "Frame": {1: "context Context", 2: "timestamp int64", 3: "pose Transform", 5: "lasers Laser*", 6: "labels Label*"},
    "Context": {1: "name string", 3: "calibrations LaserCalibration*"},
    "Transform": {1: "values double*"},
    "LaserCalibration": {
        1: "name int32",
        2: "inclinations double*",
        3: "lowest double",
        4: "highest double",
        5: "extrinsic Transform",
    },
    "Laser": {1: "name int32", 2: "first_return RangeImage", 3: "second_return RangeImage"},
    "RangeImage": {2: "image bytes", 4: "pixel_poses bytes"},
    "Matrix": {1: "values bytes", 2: "shape Shape"},  # packed floats are stored like bytes, which numpy takes at once
    "Shape": {1: "sizes int32*"},
    "Label": {
        1: "box Box",
        2: "motion Motion",
        3: "type int32",
        4: "track_id string",
        5: "difficulty int32",
        7: "num_points int32",
    },
    "Box": {
        1: "x double",
        2: "y double",
        3: "z double",
        4: "width double",
        5: "length double",
        6: "height double",
        7: "heading double",
    },
    "Motion": {1: "speed_x double", 2: "speed_y double"},
    "Object": {
        1: "label Label",
        2: "score float",
        3: "in_no_label_zone bool",
        4: "context_name string",
        5: "timestamp int64",
    },
    "Objects": {1: "objects Object*"},
    "Submission": {
        1: "task int32",
        2: "method string",
        3: "authors string*",
        4: "affiliation string",
        5: "description string",
        6: "link string",
        9: "past_frames int32",
        10: "future_frames int32",
        11: "results Objects",
        12: "sensors int32",
        13: "account string",
        14: "types int32*",
    },
}
_DEFAULTS = {("Object", "score"): "1"}
_PACKAGE = "pcdet_waymo"


def message_class(name: str) -> Any:
    """Give the class of one of the messages above."""
    return _classes()[f"{_PACKAGE}.{name}"]


def parse(name: str, content: bytes) -> Any:
    """Parse a message.

    Raises:
        ValueError: If the content is not such a message.
    """
    from google.protobuf.message import DecodeError

    try:
        return message_class(name).FromString(content)
    except DecodeError:
        raise ValueError(f"a message of the kind {name} is damaged") from None


@cache
def _classes() -> dict[str, Any]:
    from google.protobuf import descriptor_pb2, message_factory

    file = descriptor_pb2.FileDescriptorProto(name=f"{_PACKAGE}.proto", package=_PACKAGE, syntax="proto2")
    for message_name, fields in _MESSAGES.items():
        message = file.message_type.add(name=message_name)
        for number, declaration in fields.items():
            name, kind = declaration.removesuffix("*").split()
            field = message.field.add(name=name, number=number, label="LABEL_OPTIONAL")
            if declaration.endswith("*"):
                field.label = field.LABEL_REPEATED
            if kind in _MESSAGES:
                field.type = field.TYPE_MESSAGE
                field.type_name = f".{_PACKAGE}.{kind}"
            else:
                field.type = getattr(field, f"TYPE_{kind.upper()}")
            if (message_name, name) in _DEFAULTS:
                field.default_value = _DEFAULTS[message_name, name]
    return message_factory.GetMessages([file])
