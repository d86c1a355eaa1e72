import math

import numpy as np
import pytest

from pcdet.errors import ConfigError
from pcdet.structures import declare_field
from pcdet.structures.fields import FieldDeclaration


def test_a_declaration_may_be_repeated_but_not_changed():
    declare_field("declared_twice", per="point", fill=math.nan)
    declare_field("declared_twice", per="point", fill=float("nan"))
    with pytest.raises(ConfigError, match="declared already"):
        declare_field("declared_twice", per="point", fill=0)
    with pytest.raises(ConfigError, match="declared already"):
        declare_field("points", per="frame")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [({"per": "pixel"}, "use one of frame, point"), ({"per": "box", "frame_column": True}, "no frame column")],
)
def test_a_declaration_that_makes_no_sense_is_refused(arguments, message):
    with pytest.raises(ConfigError, match=message):
        declare_field("never_declared", **arguments)


@pytest.mark.parametrize(
    ("dtype", "fill"), [("u1", -1), ("i8", 0.5), ("i8", math.nan), ("?", -1), ("U3", 0), ("f4", "")]
)
def test_a_fill_value_is_never_changed_to_fit(dtype, fill):
    with pytest.raises(ConfigError, match="cannot hold"):
        FieldDeclaration("field", "point", fill).filled((2,), dtype, "rows are added")


@pytest.mark.parametrize(("dtype", "fill"), [("u1", 255), ("i4", -1), ("?", True), ("U1", "unknown"), ("f4", 0.5)])
def test_a_fill_value_that_fits(dtype, fill):
    filled = FieldDeclaration("field", "point", fill).filled((2,), dtype, "rows are added")
    assert filled.tolist() == [fill, fill]
    assert filled.dtype.kind == np.dtype(dtype).kind
