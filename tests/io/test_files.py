import errno
import os
import pickle

import numpy as np
import pytest
import torch

from pcdet.errors import CheckpointError, DataError, PcdetError
from pcdet.io.atomic import write_bytes
from pcdet.io.checkpoints import DamagedCheckpointError, read_checkpoint, write_checkpoint
from pcdet.io.pickles import read_pickle


class MakesAFolder:
    def __init__(self, path):
        self.path = str(path)

    def __reduce__(self):
        return os.mkdir, (self.path,)


@pytest.mark.parametrize("protocol", [2, 3, 4, 5])
def test_pickled_arrays_load(tmp_path, protocol):
    content = {
        "names": np.array(["Car"]),
        "boxes": np.eye(2, dtype=np.float32),
        "level": np.int32(1),
        "none": np.zeros(0),
    }
    (tmp_path / "a.pkl").write_bytes(pickle.dumps(content, protocol))
    np.testing.assert_equal(read_pickle(tmp_path / "a.pkl"), content)


def test_pickles_of_numpy_1_load(tmp_path):
    (tmp_path / "a.pkl").write_bytes(pickle.dumps(np.arange(3), 2).replace(b"numpy._core", b"numpy.core"))
    assert read_pickle(tmp_path / "a.pkl").tolist() == [0, 1, 2]


@pytest.mark.parametrize("protocol", range(2, 6))
def test_a_pickle_of_many_objects_and_frames_loads(tmp_path, protocol):
    content = [{"name": str(number), "values": np.arange(number % 50 * 200)} for number in range(300)]
    (tmp_path / "a.pkl").write_bytes(pickle.dumps(content, protocol))
    np.testing.assert_equal(read_pickle(tmp_path / "a.pkl"), content)


def test_a_pickle_in_the_text_protocol_loads(tmp_path):
    content = [[str(number), number / 7] for number in range(300)]
    (tmp_path / "a.pkl").write_bytes(pickle.dumps(content, 0))
    assert read_pickle(tmp_path / "a.pkl") == content


@pytest.mark.parametrize(
    "damaged",
    [
        pickle.LONG_BINPUT + (3_000_000).to_bytes(4, "little"),
        pickle.PUT + b"3000000\n",
        pickle.PUT + b" 3_000_000\n",
        pickle.BYTEARRAY8 + (2**33).to_bytes(8, "little"),
        pickle.BINBYTES8 + b"\xff" * 8,
        b"?",
    ],
)
def test_a_pickle_is_refused_before_a_damaged_number_is_trusted(tmp_path, damaged):
    (tmp_path / "a.pkl").write_bytes(b"\x80\x04" + pickle.EMPTY_LIST + damaged + pickle.STOP)
    with pytest.raises(DataError, match="damaged or cut off at byte 3"):
        read_pickle(tmp_path / "a.pkl")


@pytest.mark.parametrize("protocol", range(2, 6))
@pytest.mark.parametrize("dtype", ["?", ">i2", "<f4", "U3", "S5", "O", "M8[25ms]", [("a", "u1"), ("b", ">f8", (2,))]])
def test_a_pickled_array_keeps_its_type_and_its_identity(tmp_path, dtype, protocol):
    array = np.asfortranarray(np.arange(6).reshape(2, 3).astype(dtype))
    (tmp_path / "a.pkl").write_bytes(pickle.dumps([array, array], protocol))
    expected, _ = pickle.loads((tmp_path / "a.pkl").read_bytes())

    first, second = read_pickle(tmp_path / "a.pkl")
    assert first is second
    assert (type(first), first.dtype) == (np.ndarray, expected.dtype)
    np.testing.assert_array_equal(first, array)


class PickledAs:
    def __init__(self, *recipe):
        self.recipe = recipe

    def __reduce__(self):
        return self.recipe


def array_with_state(shape, dtype, values):
    return PickledAs(*np.zeros(1).__reduce__()[:2], (1, shape, dtype, False, values))


@pytest.mark.parametrize(
    "damaged",
    [
        PickledAs(np.dtype, ("f8", False, True), (3, "<", None, -1, -1, 0)),
        array_with_state((10**9,), np.dtype(object), [1]),
        array_with_state((1,), PickledAs(np.dtype, ("O8", False, True), (3, "|", *[None] * 3, -1, -1, 0)), b"address!"),
    ],
    ids=["a short state", "too few objects", "bytes as objects"],
)
def test_a_state_that_numpy_would_crash_on_is_refused(tmp_path, damaged):
    (tmp_path / "a.pkl").write_bytes(pickle.dumps(damaged))
    with pytest.raises(DataError, match="cannot load the pickle"):
        read_pickle(tmp_path / "a.pkl")


def test_loading_runs_no_code(tmp_path):
    (tmp_path / "a.pkl").write_bytes(pickle.dumps(MakesAFolder(tmp_path / "made")))
    torch.save({"model_state": {}, "extra": MakesAFolder(tmp_path / "made")}, tmp_path / "a.pth")
    with pytest.raises(DataError, match="mkdir"):
        read_pickle(tmp_path / "a.pkl")
    with pytest.raises(CheckpointError, match="could run code"):
        read_checkpoint(tmp_path / "a.pth")
    assert not (tmp_path / "made").exists()


def test_a_legacy_checkpoint_with_numpy_scalars_loads(tmp_path):
    content = {"model_state": {"w": torch.ones(1)}, "optimizer_state": {"lr": np.float64(0.5)}}
    torch.save(content, tmp_path / "a.pth", _use_new_zipfile_serialization=False)
    assert read_checkpoint(tmp_path / "a.pth")["optimizer_state"]["lr"] == 0.5


@pytest.mark.parametrize(
    "damage", [lambda b: b[: len(b) // 2], lambda b: b[:20_000] + b"?" + b[20_001:], lambda b: b""]
)
def test_a_damaged_checkpoint_is_noticed(tmp_path, damage):
    path = tmp_path / "a.pth"
    write_checkpoint(path, {"model_state": {"w": torch.zeros(10_000)}})
    path.write_bytes(damage(path.read_bytes()))
    with pytest.raises(DamagedCheckpointError):
        read_checkpoint(path)


def test_a_newer_format_is_refused(tmp_path):
    write_checkpoint(tmp_path / "a.pth", {"model_state": {}, "format_version": 99})
    with pytest.raises(CheckpointError, match="upgrade pcdet"):
        read_checkpoint(tmp_path / "a.pth")


def test_a_full_disk_leaves_the_old_file(tmp_path, monkeypatch):
    def full(_):
        raise OSError(errno.ENOSPC, "No space left on device")

    write_bytes(tmp_path / "a", b"old")
    monkeypatch.setattr(os, "fsync", full)
    with pytest.raises(PcdetError, match="No space left"):
        write_bytes(tmp_path / "a", b"new")
    assert [path.read_bytes() for path in tmp_path.iterdir()] == [b"old"]
