import struct
import sys
import tracemalloc

import laspy
import lzf
import numpy as np
import pypcd4
import pytest
from hypothesis import given
from hypothesis import strategies as st

from pcdet.errors import DataError, PcdetError
from pcdet.io.documents import read_json, read_xml
from pcdet.io.scans import Cloud, read_cloud
from pcdet.io.scans.columns import contradicts_columns

POINTS = np.array([[1.5, -2, 3, 7], [4, 5.25, -6, 200], [np.nan, np.nan, np.nan, 0], [0, 0.5, 1, 13]])
HEADER = (
    "FIELDS x y z _ intensity _\nSIZE 4 4 4 1 2 1\nTYPE F F F U U U\nCOUNT 1 1 1 4 1 0\nWIDTH 2\nHEIGHT 2\nDATA {}\n"
)
PADDED = np.zeros(4, [*((axis, "<f4") for axis in "xyz"), ("_", "u1", 4), ("intensity", "<u2")])
PADDED["x"], PADDED["y"], PADDED["z"], PADDED["intensity"] = POINTS.T
PLY = "ply\r\nformat {} 1.0\r\nelement camera 1\r\nproperty uchar a\r\nelement vertex {}\r\n{}element face 0\r\nproperty list uchar int v\r\nend_header\r\n"  # noqa: E501
PROPERTIES = "".join(f"property double {name}\r\n" for name in ("x", "y", "z", "scalar_Intensity"))
LIST = "property list uchar float echoes\r\n"


def rows(separator=" ", end="\n"):
    return "".join(separator.join(map(str, row)) + end for row in POINTS)


def compressed(data, size=None):
    packed = lzf.compress(data, 200)
    return HEADER.format("binary_compressed").encode() + struct.pack("<II", len(packed), size or len(data)) + packed


def npy(array, **options):
    return lambda path: np.save(path, array, **options)


def write(folder, name, content):
    path = folder / name
    content(path) if callable(content) else path.write_bytes(content.encode() if isinstance(content, str) else content)
    return path


SAME_SCAN = {
    "single.bin": POINTS.astype("<f4").tobytes(),
    "half.npy": npy(POINTS.astype(np.float16)),
    "long.npy": npy(POINTS.astype(np.longdouble)),
    "big_endian.npy": npy(np.asfortranarray(POINTS.astype(">f8"))),
    "image.npy": npy(POINTS.reshape(2, 2, 4)),
    "records.npy": npy(PADDED),
    "padded.PCD": HEADER.format("binary").encode() + PADDED.tobytes(),
    "squeezed.pcd": compressed(b"".join(PADDED[name].tobytes() for name in ("x", "y", "z", "intensity"))),
    "windows.pcd": "\ufeff# a comment\r\nFIELDS x y z Intensity\r\nPOINTS 4\r\nDATA ascii\r\n\r\n"
    + rows("\t", " \r\n"),
    "ascii.ply": PLY.format("ascii", 4, PROPERTIES) + "9\n" + rows() + "3 0 1 2\n",
    "big.ply": PLY.format("binary_big_endian", 4, PROPERTIES).encode() + b"9" + POINTS.astype(">f8").tobytes(),
    "msvc.pcd": "FIELDS x y z intensity ok\nSIZE 4 4 4 4 1\nTYPE F F F F B\nPOINTS 4\nDATA ascii\n"
    + rows(end=" 1\n").replace("nan nan nan", "-nan(ind) 1.#QNAN NAN"),
    "lists.ply": PLY.format("ascii", 4, LIST + PROPERTIES)
    + "9\n"
    + "".join(f"{count} {'7 ' * count}{row}\n" for count, row in enumerate(rows().splitlines())),
    "binary_lists.ply": PLY.format("binary_big_endian", 4, LIST + PROPERTIES)
    .replace("property uchar a", "property list ushort uchar a")
    .encode()
    + b"\0\2ab"
    + b"".join(bytes([count]) + bytes(4 * count) + row.astype(">f8").tobytes() for count, row in enumerate(POINTS)),
    "plain.txt": rows(),
    "counted.pts": "4\n" + rows(end="\r\n\r\n"),
    "header.csv": ('"x","y","z","reflectance"\n' + rows(",")).encode("utf-16"),
    "units.csv": "X (m);Y (m);Z (m);Intensity\n" + rows(";").replace(".", ","),
    "reordered.asc": "//X Z Y Intensity\n" + "".join(f"{x} {z} {y} {i}\n" for x, y, z, i in POINTS),
}


@pytest.mark.parametrize("name", SAME_SCAN)
def test_one_scan_in_many_spellings(tmp_path, name):
    cloud = read_cloud(write(tmp_path, name, SAME_SCAN[name]))
    np.testing.assert_array_equal(np.column_stack([cloud.xyz, cloud.fields["intensity"]]), POINTS)


@given(st.integers(0, 2**31), st.integers(3, 8), st.sampled_from(["<f4", "<f8"]))
def test_a_bin_files_columns_and_type_are_worked_out(tmp_path_factory, seed, columns, dtype):
    rng = np.random.default_rng(seed)
    others = [rng.random(840), rng.integers(0, 32, 840), rng.integers(0, 255, 840), np.zeros(840), rng.random(840) / 10]
    points = np.column_stack([*rng.normal([0, 0, -1], [20, 20, 0.6], (840, 3)).T, *others])[:, :columns].astype("<f4")
    cloud = read_cloud(write(tmp_path_factory.mktemp("bin"), "a.bin", points.astype(dtype).tobytes()))
    np.testing.assert_array_equal(np.column_stack([cloud.xyz, *cloud.fields.values()]), points)


@pytest.mark.parametrize("gap", [np.nan, 0])
@pytest.mark.parametrize("columns", [3, 4, 5, 6])
def test_a_bin_file_is_judged_past_its_missing_returns(tmp_path, gap, columns):
    rng = np.random.default_rng(0)
    points = np.column_stack([rng.normal([0, 0, -1], [20, 20, 0.6], (60_000, 3)), rng.random((60_000, 3)) * [1, 32, 9]])
    points = points[:, :columns].astype("<f4")
    points[:20_000] = gap
    path = write(tmp_path, "a.bin", points.tobytes())
    assert 3 + len(read_cloud(path).fields) == columns
    assert [contradicts_columns(path, width) for width in (4, 5)] == [columns != 4, columns != 5]


def test_fields_are_picked_by_name_or_number_in_any_format(tmp_path):
    for name, fields in (("single.bin", {"x": 2, "y": 1, "z": 3}), ("padded.PCD", {"x": "Y", "y": "x"})):
        cloud = read_cloud(write(tmp_path, name, SAME_SCAN[name]), fields=fields)
        np.testing.assert_array_equal(np.column_stack([cloud.xyz, cloud.fields["intensity"]]), POINTS[:, [1, 0, 2, 3]])
        with pytest.raises(DataError, match="has no field 9"):
            read_cloud(tmp_path / name, fields={"intensity": 9})


@pytest.mark.parametrize("point_format", [1, 6])
def test_withheld_points_count_as_deleted(tmp_path, point_format):
    data = laspy.LasData(laspy.LasHeader(point_format=point_format))
    data.x, data.y, data.z = np.arange(9.0).reshape(3, 3)
    data.withheld = np.array([0, 1, 0], bool)
    data.write(tmp_path / "a.las")
    assert read_cloud(tmp_path / "a.las").xyz[:, 0].tolist() == [0, 2]


def las(path, count=None):
    header = laspy.LasHeader(point_format=3)
    header.offsets, header.scales = [500_000, 5_400_000, 0], [0.001] * 3
    data = laspy.LasData(header)
    data.x, data.y, data.z, data.intensity = np.array([[500_001.001], [5_400_002.002], [3.003], [900]])
    data.write(path)
    if count:
        path.write_bytes(path.read_bytes()[:107] + struct.pack("<I", count) + path.read_bytes()[111:])


@pytest.mark.parametrize("name", ["a.las", "a.laz"])
def test_survey_coordinates_keep_their_millimetres(tmp_path, name, monkeypatch):
    cloud = read_cloud(path := write(tmp_path, name, las))
    assert [*cloud.xyz[0], *cloud.fields["intensity"]] == pytest.approx(
        [500_001.001, 5_400_002.002, 3.003, 900], abs=1e-6
    )
    monkeypatch.setitem(sys.modules, "laspy", None)
    with pytest.raises(PcdetError, match=r"pip install 'pcdet\[las\]'"):
        read_cloud(path)


CLAIM = "FIELDS x y z\nPOINTS {}\nDATA {}\n1 2 3\n"
BAD_SCANS = {
    "claims.pcd": (CLAIM.format(90_000_000, "binary"), "claims 1,080,000,000 bytes"),
    "lines.pcd": (CLAIM.format(90_000_000, "ascii"), "claims 90,000,000 points, but it has 1"),
    "limit.pcd": (CLAIM.format(10**12, "binary"), "the limit is 100,000,000"),
    "word.pcd": (CLAIM.format(2, "ascii") + "4 five 6\n", r"word.pcd:5: value 2 is 'five'"),
    "wide.pcd": ("FIELDS x\nCOUNT 999999999\nPOINTS 1\nDATA binary\n", "1 to 1024 values"),
    "bomb.pcd": (compressed(b"x" * 56, size=4_000_000_000), "does not match the header"),
    "no_z.pcd": ("FIELDS x y\nPOINTS 0\nDATA ascii\n", "has no field z"),
    "endless.pcd": (b"\0" * 2_000_000, "the header has no end"),
    "claims.ply": (PLY.format("binary_little_endian", 90_000_000, PROPERTIES) + "9", "cut off"),
    "claims.las": (lambda path: las(path, 90_000_000), "cut off"),
    "claims.laz": (lambda path: las(path, 90_000_000), "damaged"),
    "text.las": ("not a scan", "damaged"),
    "claims.npy": (
        b"\x93NUMPY\x01\x00\x44\x00" + b"{'descr':'<f8','fortran_order':False,'shape':(900000000,4)}".ljust(68),
        "cut off",
    ),
    "code.npy": (npy(np.array([{}]), allow_pickle=True), "not an array of numbers"),
    "flat.npy": (npy(np.ones(8)), r"shape \[8\]"),
    "short.txt": ("1 2 3\n\n4 5\n", "short.txt:3: the line has 2 values, not 3"),
    "odd.bin": (b"12345", "cut off"),
    "scan.e57": ("", "not a known kind"),
}


@pytest.mark.parametrize("name", BAD_SCANS)
def test_bad_scans_are_refused_with_little_memory(tmp_path, name):
    path = write(tmp_path, name, BAD_SCANS[name][0])
    tracemalloc.start()
    with pytest.raises(DataError, match=BAD_SCANS[name][1]) as caught:
        read_cloud(path)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert (caught.value.path, peak < 80 << 20) == (path, True)


@pytest.mark.parametrize("header", ["{'descr': ('<f4',", "{[1]: 2}", "  a\n b", "{'shape'\0}"])
def test_a_damaged_npy_header_gets_a_message(tmp_path, header):
    (path := tmp_path / "scan.npy").write_bytes(b"\x93NUMPY\x01\x00" + bytes([len(header), 0]) + header.encode())
    with pytest.raises(DataError, match="not an array of numbers"):
        read_cloud(path)


@given(st.sampled_from(sorted(SAME_SCAN)), st.data())
def test_a_damaged_scan_reads_or_gets_a_message(tmp_path_factory, name, data):
    content = bytearray((path := write(tmp_path_factory.mktemp("scan"), name, SAME_SCAN[name])).read_bytes())
    start = data.draw(st.integers(0, len(content)))
    content[start : start + data.draw(st.sampled_from([1, 3, 999]))] = data.draw(
        st.sampled_from([b"", b"-", b"\xff", b" 9\n"])
    )
    path.write_bytes(content)
    try:
        outcome = read_cloud(path).xyz.shape[1]
    except DataError as error:
        outcome = error.path
    assert outcome in (3, path)


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.json", "[" * 65 + "]" * 65, "nested more than 64"),
        ("a.json", '{"a": 1,\n}', "a.json:.*not valid JSON"),
        ("a.json", "1" * 5000, "not valid JSON"),
        ("a.xml", "<a>" * 65, "nested more than 64"),
        ("a.xml", '<!DOCTYPE a [<!ENTITY b "c">]><a>&b;</a>', "declares an entity"),
        ("a.xml", "<a>\n</b>", "a.xml:2: not valid XML"),
    ],
    ids=range(6),
)
def test_documents_past_their_limits(tmp_path, name, content, message):
    with pytest.raises(DataError, match=message):
        (read_json if name.endswith("json") else read_xml)(write(tmp_path, name, content))


def test_brackets_in_strings_are_no_nesting(tmp_path):
    assert read_json(write(tmp_path, "a.json", '["\\\\", "\\"' + "[" * 99 + '"]')) == ["\\", '"' + "[" * 99]


def test_real_files_agree_with_their_libraries(shared):
    paths = sorted((shared / "data" / "formats").glob("**/*.*"))
    assert len(paths) == 27
    for path in paths:
        cloud = read_cloud(path)
        if path.suffix == ".pcd":
            expected = (
                pypcd4.PointCloud.from_path(path).numpy(("x", "y", "z"))
                if "bunny" not in path.name
                else np.loadtxt(path, skiprows=10)
            )
        elif path.suffix == ".ply":
            count = int(path.read_bytes().split(b"element vertex ")[1].split()[0])
            data = path.read_bytes().split(b"end_header\n")[1]
            expected = np.frombuffer(data, "<f4", count * (3 + len(cloud.fields))).reshape(count, -1)[:, :3]
        else:
            expected = laspy.read(path).xyz
        np.testing.assert_allclose(cloud.xyz, expected.reshape(-1, 3), rtol=1e-6, err_msg=path.name)


@pytest.mark.parametrize("first", ["n/a", "#DIV/0!", "about 1.5"])
def test_a_damaged_first_point_is_not_taken_for_a_title(tmp_path, first):
    (path := tmp_path / "scan.csv").write_text(f"x,y,z\n{first},2,3\n4,5,6\n")
    with pytest.raises(DataError, match=r"scan.csv:2"):
        read_cloud(path)


@pytest.mark.filterwarnings("error")
def test_a_signalling_nan_beside_wider_coordinates_draws_no_warning():
    signalling = np.array([0x7F800001], np.uint32).view(np.float32)
    assert np.isnan(Cloud.from_fields({"x": signalling, "y": np.zeros(1), "z": np.zeros(1)}).xyz[0, 0])
