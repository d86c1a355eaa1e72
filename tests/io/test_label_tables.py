import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from pcdet.errors import DataError
from pcdet.io.labels.boxes import Labels
from pcdet.io.labels.text import format_text_labels, read_text_labels

BOXES = np.array([[1.5, -2, 0.5, 4, 2, 1, 0.25], [8.25, 3, 0, 1, 0.5, 2, -1], [-4.5, 6, 1, 2, 1, 1, 3]])


def lines(row):
    keys = ("x", "y", "z", "l", "w", "h", "yaw")
    return "".join(
        row.format(**dict(zip(keys, box, strict=True)), X=1000 * box[0], deg=np.degrees(box[6]), n=n + 11) + "\n"
        for n, box in enumerate(BOXES.tolist())
    )


def read(folder, text):
    (folder / "a.txt").write_text(text, "utf-8")
    return read_text_labels(folder / "a.txt")


BOX = "{x} {y} {z} {l} {w} {h} {yaw}"
CELLS = BOX.replace(" ", ",")


@pytest.mark.parametrize(
    ("text", "name"),
    [
        (",x,y,z,dx,dy,dz,heading,class\n" + lines(f"{{n}},{CELLS},car"), "car"),
        (
            "track_id,Class,H,W,L,cx,cy,cz,Yaw,score\n" + lines("{n},2 wheeler,{h},{w},{l},{x},{y},{z},{yaw},0.9"),
            "2 wheeler",
        ),
        ("class_id x y z l w h yaw frame\n" + lines(f"3 {BOX} 7"), "3"),
        ("# x y z length width height rot_z label id\n" + lines(f"{BOX} traffic cone {{n}}"), "traffic cone"),
        ("x (mm),y,z,l,w,h,yaw (deg),type\n" + lines("{X},{y},{z},{l},{w},{h},{deg},C#"), "C#"),
        ("x,y,z,l,w,h,yaw,name\nmm,m,m,m,m,m,deg,-\n" + lines("{X},{y},{z},{l},{w},{h},{deg},car"), "car"),
        (
            "Labels of frame 12\n\nx;y;z;l;w;h;yaw;name;\n" + lines(f"{BOX} car ").replace(" ", ";").replace(".", ","),
            "car",
        ),
        ("Checked twice\n" + lines(f"{BOX} pallet 2  # by the door"), "pallet 2"),
        (lines(f'{CELLS},"car, long"'), "car, long"),
        (lines(f"{BOX} 3"), "3"),
        (lines(f"3 {BOX}"), "3"),
    ],
    ids=range(11),
)
def test_one_frame_in_many_tables(tmp_path, text, name):
    boxes, names, _ = read(tmp_path, text)
    np.testing.assert_allclose(boxes, BOXES)
    assert names.tolist() == [name] * 3


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (lines(f"{BOX} car {{n}}"), "followed by a number"),
        (lines(f"{CELLS},car,0.9"), "followed by a number"),
        ("x y z a b c d name\n" + lines(f"{BOX} car"), "neither a box nor a header"),
        ("track_id x y z l w h yaw\n" + lines(f"{{n}} {BOX}"), "which column has the class"),
        ("name x y z l w h yaw\ncar 1 2 3\n", "4 fields, and the header 8"),
        ("frame x y z l w h yaw name\n" + lines(f"{{n}} {BOX} car"), "several frames"),
        ("x y z l w h yaw(grad) name\n" + lines(f"{BOX} car"), "in grad, which is not known"),
        ("name x y z l w h yaw\n" + lines(f"car 5 {BOX}"), "9 fields, and the header 8"),
    ],
    ids=range(8),
)
def test_an_unclear_table_is_refused(tmp_path, text, message):
    with pytest.raises(DataError, match=message):
        read(tmp_path, text)


NAMES = st.text('ab2.#,;" é', min_size=1, max_size=8).map(lambda name: " ".join(name.split())).filter(bool)


@given(st.lists(NAMES, min_size=3, max_size=3))
def test_any_name_survives_writing_and_reading(tmp_path_factory, names):
    labels = read(tmp_path_factory.mktemp("labels"), format_text_labels(Labels(BOXES, np.array(names))))
    np.testing.assert_allclose(labels.boxes, BOXES)
    assert labels.names.tolist() == names


def test_a_track_id_is_kept(tmp_path):
    labels = read(tmp_path, "track_id class x y z l w h yaw\n" + lines("{n} car {x} {y} {z} {l} {w} {h} {yaw}"))
    assert labels.track_ids.tolist() == ["11", "12", "13"]
