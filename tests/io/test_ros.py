"""ROS messages and recordings."""

import dataclasses
import hashlib
import json
import sys
from types import SimpleNamespace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.spatial.transform import Rotation

from harness.bags import PERIOD, START, as_records, bag_writer, cloud_message, write_recording
from pcdet.errors import DataError, PcdetError
from pcdet.io.ros.clouds import cloud_from_message, stamp_of
from pcdet.io.ros.recordings import Recording
from pcdet.structures.geometry import angles_from_rotation, rotation_from_angles

SCANS = np.random.default_rng(0).normal(size=(3, 50, 4)).astype(np.float32)
KINDS = ["drive.bag", "drive", "drive_mcap"]


@given(st.integers(0, 2**31), st.sampled_from("<>"), st.sampled_from(["u1", "i2", "u2", "u4", "f4", "f8"]))
def test_any_layout_decodes_to_its_returns(seed, order, intensity_type):
    rng = np.random.default_rng(seed)
    types = dict.fromkeys("xyz", rng.choice(["f4", "f8"])) | {"intensity": intensity_type, "ring": "u2"}
    names = rng.permutation(list(types)).tolist()
    ends = np.cumsum([rng.integers(4) + np.dtype(types[name]).itemsize for name in names])
    offsets = [int(end) - np.dtype(types[name]).itemsize for name, end in zip(names, ends, strict=True)]
    formats = [order + types[name] for name in names]
    layout = {"names": names, "formats": formats, "offsets": offsets, "itemsize": int(ends[-1] + rng.integers(4))}
    records = np.zeros((3, 4), np.dtype(layout))
    for name in names:
        records[name] = rng.integers(1, 200, (3, 4))
    records["y"][0, 0] = np.nan
    records["x"][0, 1] = records["y"][0, 1] = records["z"][0, 1] = records["z"][0, 2] = 0

    cloud = cloud_from_message(cloud_message(records, padding=int(rng.integers(9))))
    returns = records.reshape(-1)[2:]
    assert cloud.xyz.tolist() == np.column_stack([returns[axis] for axis in "xyz"]).tolist()
    assert cloud.fields["intensity"].tolist() == returns["intensity"].tolist()


def test_livoxs_own_message_and_another_field_as_the_intensity():
    points = [SimpleNamespace(x=x, y=0, z=0, reflectivity=200, tag=16, line=3, offset_time=9) for x in (0, 2.5)]
    message = SimpleNamespace(timebase=5, points=points)
    cloud = cloud_from_message(message)
    assert (cloud.xyz.tolist(), cloud.fields["intensity"].tolist()) == ([[2.5, 0, 0]], [200])
    assert cloud_from_message(message, {"intensity": "tag"}).fields["intensity"].tolist() == [16]


@pytest.mark.parametrize("change", [{"width": 51}, {"point_step": 8}, {"height": 2**31}, {"fields": []}])
def test_a_layout_that_does_not_fit_is_refused(change):
    with pytest.raises(DataError, match=r"malformed|no field x"):
        cloud_from_message(dataclasses.replace(cloud_message(as_records(SCANS[0])), **change))


@pytest.mark.parametrize("name", [*KINDS, "drive/drive.db3", "drive_mcap/drive_mcap.mcap"])
def test_each_kind_of_recording_is_read(tmp_path, name):
    write_recording(tmp_path / name.partition("/")[0], SCANS)
    recording = Recording(tmp_path / name)
    assert (len(recording), recording.topic, recording.mounting()) == (3, "/points", None)
    found = list(recording.messages({0, 2}))
    assert [(number, stamp_of(message)) for number, _, message in found] == [(0, START), (2, START + 2 * PERIOD)]
    assert np.array_equal(cloud_from_message(found[1][2]).xyz, SCANS[2, :, :3])


@pytest.mark.parametrize(
    ("name", "repair"),
    [("drive.bag", "rosbag reindex"), ("drive/drive.db3", "ros2 bag"), ("drive_mcap/drive_mcap.mcap", "mcap recover")],
)
@pytest.mark.parametrize("share", [0, 0.6])
def test_a_cut_off_file_names_its_repair(tmp_path, name, repair, share):
    write_recording(tmp_path / name.partition("/")[0], SCANS)
    content = (tmp_path / name).read_bytes()
    (tmp_path / name).write_bytes(content[: int(share * len(content))])
    with pytest.raises(DataError, match=f"(?s)cut off.*{repair}"):
        list(Recording(tmp_path / name).messages(range(3)))


def test_a_topic_is_never_guessed(tmp_path):
    path = write_recording(tmp_path / "drive", SCANS, topics=("/left", "/right"))
    assert Recording(path, "right").topic == "/right"
    for topic in (None, "/middle"):
        with pytest.raises(DataError, match="one of /left, /right"):
            Recording(path, topic)


def test_raw_packets_are_explained(tmp_path):
    from rosbags.typesys import get_types_from_msg

    with bag_writer(tmp_path / "drive") as (write, store):
        store.register(get_types_from_msg("uint8 size", "velodyne_msgs/msg/VelodyneScan"))
        write("/packets", store.types["velodyne_msgs/msg/VelodyneScan"](1), START)
    with pytest.raises(DataError, match=r"(?s)/packets \(velodyne_msgs.*vendor's driver"):
        Recording(tmp_path / "drive")


@pytest.mark.parametrize("name", KINDS[:2])
def test_the_mounting_is_the_chain_up_to_the_vehicle(tmp_path, name):
    rack, sensor, heading = Rotation.random(3, random_state=0)
    links = [("/rack", "lidar", sensor), ("map", "base_link", heading), ("base_link", "rack", rack)]
    links = [(parent, child, turn.as_quat()) for parent, child, turn in links]
    frame, rotation = Recording(write_recording(tmp_path / name, SCANS, links=links)).mounting()
    assert frame == "base_link"
    np.testing.assert_allclose(rotation_from_angles(*angles_from_rotation(rotation)), (rack * sensor).as_matrix())

    loop = [("rack", "lidar", links[0][2]), ("lidar", "rack", links[0][2])]
    assert Recording(write_recording(tmp_path / f"loop_{name}", SCANS, links=loop)).mounting() is None


def test_the_extra_is_named(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "rosbags.highlevel", None)
    with pytest.raises(PcdetError, match=r"pcdet\[ros\]"):
        Recording(tmp_path / "drive.bag")


def test_recordings_of_other_programs(shared):
    folder = shared / "data" / "recordings"
    checked = 0
    for name, topics in json.loads((folder / "expected.json").read_text()).items():
        for topic, clouds in topics.items():
            if not isinstance(clouds, list):
                continue
            recording = Recording(folder / name, topic)
            for (_, _, message), expected in zip(recording.messages(range(99)), clouds, strict=True):
                cloud = cloud_from_message(message)
                table = np.column_stack([cloud.xyz, cloud.fields.get("intensity", np.zeros(0))]).astype("<f4")
                found = stamp_of(message), len(cloud), hashlib.sha256(table.tobytes()).hexdigest()
                assert found == (expected["stamp_ns"], expected["valid"], expected["sha256"]), topic
                checked += 1
    assert checked >= 9
    with pytest.raises(DataError, match="raw packets"):
        Recording(folder / "packets_only_ros2")
