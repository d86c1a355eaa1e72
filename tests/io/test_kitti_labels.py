import pytest

from pcdet.errors import DataError
from pcdet.io.kitti_labels import format_objects, read_objects

LINE = "Car 0.25 1 -1.5 10 20 110 70 1.5 1.6 3.9 -2.5 1.7 20 0.5"


@pytest.mark.parametrize(
    "content",
    [
        LINE.encode(),
        f"\r\n{LINE}  \r\n\r\n".encode("utf-8-sig"),
        LINE.encode("utf-16"),
        LINE.replace(" ", "\t").lower().encode(),
        LINE.replace(" ", ",").encode(),
        LINE.replace(" ", ";").replace(".", ",").encode(),
        f"# a comment\n{LINE}".encode(),
        f"{LINE} 120 day_one 0007".encode(),
        f"{LINE} a1b2".encode(),
    ],
)
def test_every_spelling_gives_the_same_object(tmp_path, content):
    (tmp_path / "a.txt").write_bytes(content)
    objects = read_objects(tmp_path / "a.txt")
    assert {name: values.tolist()[0] for name, values in objects.fields().items()} == {
        "name": "Car",
        "truncated": 0.25,
        "occluded": 1,
        "alpha": -1.5,
        "bbox": [10, 20, 110, 70],
        "dimensions": [3.9, 1.5, 1.6],
        "location": [-2.5, 1.7, 20],
        "rotation_y": 0.5,
        "score": -1,
    }
    assert list(map(float, format_objects(objects).split()[1:])) == list(map(float, LINE.split()[1:]))


@pytest.mark.parametrize(
    ("line", "message"),
    [
        (LINE[:-4], "14 fields"),
        (f"{LINE} {LINE}", "30 fields"),
        (LINE.replace("3.9", "long"), "length is 'long'"),
        (LINE.replace("20 0.5", "nan 0.5"), "z is 'nan'"),
        (LINE.replace("1.6", "0"), "must be positive"),
    ],
)
def test_a_malformed_line_is_named(tmp_path, line, message):
    (tmp_path / "a.txt").write_text(f"{LINE}\n{line}\n")
    with pytest.raises(DataError, match=rf"a\.txt:2: .*{message}"):
        read_objects(tmp_path / "a.txt")
