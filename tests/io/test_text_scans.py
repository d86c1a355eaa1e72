"""Text scans as programs write them."""

import csv
import io

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from pcdet.errors import DataError
from pcdet.io.scans import read_cloud

POINTS = np.array([[1.5, -2, 3, 7], [4, 5.25, -6, 200], [0, 0.5, 1, 13], [8, 9, 0.25, 0], [-3, 2, 1, 99]])


def lines(row):
    """`row` is a format for one point. It may use `n`, its number from 0, `m`, from 1, and X, Y, Z in millimetres."""
    return "".join(
        row.format(x=x, y=y, z=z, i=i, n=n, m=n + 1, X=1000 * x, Y=1000 * y, Z=1000 * z) + "\n"
        for n, (x, y, z, i) in enumerate(POINTS.tolist())
    )


def read(folder, text, **options):
    path = folder / "scan.csv"
    path.write_text(text, "utf-8")
    cloud = read_cloud(path, **options)
    return np.column_stack([cloud.xyz, cloud.fields["intensity"]])


SPELLINGS = {
    "pandas": ",x,y,z,intensity\n" + lines("{n},{x},{y},{z},{i}"),
    "an unnamed last column": "intensity,z,y,x,\n" + lines("{i},{z},{y},{x},{n}"),
    "pandas without names": ",0,1,2,3\n" + lines("{n},{x},{y},{z},{i}"),
    "pandas without names or index": "0,1,2,3\n" + lines("{x},{y},{z},{i}"),
    "pandas with gaps": "note,x,y,z,ring,intensity\n" + lines(",{x},{y},{z},,{i}").replace(",0.0,", "late,0.0,", 1),
    "write.csv": '"","x","y","z","intensity"\n' + lines('"{m}",{x},{y},{z},{i}'),
    "write.csv without names": '"","V1","V2","V3","V4"\n' + lines('"{m}",{x},{y},{z},{i}'),
    "write.csv2": '"";"x";"y";"z";"intensity"\n' + lines('"{m}";{x};{y};{z};{i}').replace(".", ","),
    "write.table": '"x" "y" "z" "intensity" "a note"\n' + lines('"{m}" {x} {y} {z} {i} "on top"'),
    "savetxt": "# t x y z intensity\n" + lines("9.9e+01 {x:e} {y:e} {z:e} {i:e}"),
    "savetxt with commas": "# made by a script\n# intensity x y z\n" + lines("{i},{x},{y},{z}"),
    "CloudCompare": "//X,Y,Z,R,G,B,Intensity,Return Number\n5\n" + lines("{x},{y},{z},9,9,9,{i},1"),
    "CloudCompare with blanks": "//X Y Z R G B Intensity Return Number\n" + lines("{x} {y} {z} 9 9 9 {i} 1"),
    "ParaView": '"intensity","Points:0","Points:1","Points:2"\n' + lines("{i},{x},{y},{z}"),
    "VeloView": "intensity,laser_id,Points_m_XYZ:0,Points_m_XYZ:1,Points_m_XYZ:2\n" + lines("{i},3,{x},{y},{z}"),
    "Ouster": "# frame num: 0\n# TIMESTAMP (ns), REFLECTIVITY (%), X1 (mm), Y1 (mm), Z1 (mm)\n"
    + lines("1700000000000000000,{i},{X},{Y},{Z}"),
    "Livox": "Version,Error Code,X,Y,Z,Reflectivity\n" + lines("5,0x0000000a,{x},{y},{z},{i}"),
    "units in names": "time [s] x [mm] y [mm] z [mm] intensity\n" + lines("9 {X} {Y} {Z} {i}"),
    "units as suffixes": "z_mm\ty_mm\tx_m\tIntensity\n" + lines("{Z}\t{Y}\t{x}\t{i}"),
    "a row of units": "intensity;x;y;z\n-;[mm];[mm];[mm]\n" + lines("{i};{X};{Y};{Z}"),
    "text first": "sensor,time,x,y,z,intensity\n" + lines('"top, left",2024-01-01 12:00:00,{x},{y},{z},{i}'),
    "a survey": "Point ID,Northing,Easting,Elevation,Intensity\n" + lines("P{m},{y},{x},{z},{i}"),
    "a spreadsheet": "Scan of the yard;;;;\n;;;;\nx;y;z;intensity;\n" + lines("{x};{y};{z};{i};") + ";;;;\n",
    "a title as wide as the table": "Scan of the yard\n" + lines("{x} {y} {z} {i}"),
    "a header that ends early": "x y z\n" + lines("{x} {y} {z} {i}"),
    "mixed separators": lines("{x} {y} {z}, {i}"),
    "quoted decimal commas": "x,y,z,intensity\n" + lines('"{x}";"{y}";"{z}";"{i}"').replace(".", ",").replace(";", ","),
}


@pytest.mark.parametrize("name", SPELLINGS)
def test_one_scan_as_many_programs_write_it(tmp_path, name):
    np.testing.assert_array_equal(read(tmp_path, SPELLINGS[name]), POINTS)


@given(st.permutations(["x", "y", "z", "intensity", "frame id", "note"]), st.sampled_from(",;\t "), st.integers(0, 2))
def test_columns_in_any_order_from_pythons_writer(tmp_path_factory, order, delimiter, quoting):
    text = io.StringIO()
    writer = csv.DictWriter(text, order, delimiter=delimiter, quoting=quoting, lineterminator="\n")
    writer.writeheader()
    for x, y, z, intensity in POINTS.tolist():
        writer.writerow({"x": x, "y": y, "z": z, "intensity": intensity, "frame id": 4, "note": 'a "b", c'})
    np.testing.assert_array_equal(read(tmp_path_factory.mktemp("scan"), text.getvalue()), POINTS)


@pytest.mark.parametrize(
    ("text", "message", "fields"),
    [
        (
            "t,fwd,left,up,amp\n" + lines("9,{x},{y},{z},{i}"),
            "it has t, fwd, left, up, amp",
            ("fwd", "Left", "up", "amp"),
        ),
        ("# id,a,b,c,points\n" + lines("9,{x},{y},{z},{i}"), "which columns", ("a", "b", "c", 5)),
        ("fwd;left;up\n" + lines("{x};{y};{z};{i}"), "it has fwd, left, up", (1, 2, 3, 4)),
        ("# t a b c d\n" + lines("9 {x} {y} {z} {i}"), "it has t, a, b, c, d", (2, 3, 4, 5)),
        (lines("{n},{x},{y},{z},{i}"), "the first column counts the rows", (2, 3, 4, 5)),
        ("x,x,y,z,intensity\n" + lines("9,{x},{y},{z},{i}"), "several columns are named x", (2, 3, 4, 5)),
    ],
    ids=range(6),
)
def test_unclear_columns_are_refused_until_they_are_named(tmp_path, text, message, fields):
    with pytest.raises(DataError, match=f"(?s){message}.*SCANS.FIELDS"):
        read(tmp_path, text)
    names = dict(zip(["x", "y", "z", "intensity"], fields, strict=True))
    np.testing.assert_array_equal(read(tmp_path, text, fields=names), POINTS)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("x (deg),y (deg),z (m),intensity\n" + lines("{x},{y},{z},{i}"), "no known unit of length"),
        ("Point ID x y z intensity\n" + lines("7 {x} {y} {z} {i}"), "names 6 columns, but the points have 5"),
        ("x,y,z,intensity\n1,2,3,4\n1,5,2,3,4\n", "scan.csv:3: the line has 5 values, not 4"),
        ("x,y,z,intensity\n1,2,3,4\n1,2,3,high\n", "scan.csv:3: value 4 is 'high'"),
    ],
    ids=range(4),
)
def test_what_cannot_be_read_gets_a_message(tmp_path, text, message):
    with pytest.raises(DataError, match=message):
        read(tmp_path, text)


@pytest.mark.parametrize("missing", ["", "NA", "NaN", "-nan(ind)", "1.#QNAN"])
def test_a_missing_return(tmp_path, missing):
    points = read(tmp_path, f"x,y,z,intensity\n{missing},{missing},{missing},0\n1,2,3,4\n")
    np.testing.assert_array_equal(points, [[np.nan, np.nan, np.nan, 0], [1, 2, 3, 4]])
