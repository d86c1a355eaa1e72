import functools
import hashlib
import shutil
import threading
from http.server import HTTPServer, SimpleHTTPRequestHandler

import pytest

from pcdet.datasets.kitti import splits
from pcdet.errors import DataError

LIST = b"000002\n000005"


@pytest.fixture
def mirror(kitti, tmp_path, monkeypatch):
    """A local server with a `train.txt` that counts as the standard one. `kitti` has no lists."""
    shutil.rmtree(kitti / "ImageSets")
    folder = tmp_path / "mirror"
    folder.mkdir()
    (folder / "train.txt").write_bytes(LIST)
    with HTTPServer(("127.0.0.1", 0), functools.partial(SimpleHTTPRequestHandler, directory=folder)) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        monkeypatch.setenv("PCDET_SPLITS_URL", f"http://127.0.0.1:{server.server_port}")
        monkeypatch.setenv("PCDET_CACHE_DIR", str(tmp_path / "cache"))
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        monkeypatch.setitem(splits.STANDARD_SHA256, "train", hashlib.sha256(LIST).hexdigest())
        yield folder
        server.shutdown()


@pytest.mark.parametrize(("mode", "read_only"), [(0o755, False), (0o555, True)])
def test_the_standard_list_is_downloaded_once(kitti, mirror, mode, read_only):
    kitti.chmod(mode)
    assert splits.split_frames(kitti, "train") == ["000002", "000005"]
    (mirror / "train.txt").unlink()
    assert splits.split_frames(kitti, "train") == ["000002", "000005"]
    assert (kitti / "ImageSets").exists() != read_only


def test_a_download_with_another_hash_is_not_kept(kitti, mirror):
    (mirror / "train.txt").write_bytes(b"000003")
    with pytest.raises(DataError, match="wrong SHA-256"):
        splits.split_frames(kitti, "train")
    assert not (kitti / "ImageSets").exists()


def test_a_failed_download_says_where_the_list_goes(kitti, mirror):
    with pytest.raises(DataError, match="save it as this file") as caught:
        splits.split_frames(kitti, "val")
    assert caught.value.path == kitti / "ImageSets" / "val.txt"


def test_list_spellings(kitti):
    (kitti / "ImageSets" / "mine.txt").write_bytes(b"\xef\xbb\xbf000001\r\n\r\n2\r\n000003.bin \r\n")
    assert splits.split_frames(kitti, "mine") == ["000001", "000002", "000003"]
    (kitti / "ImageSets" / "mine.txt").write_text("000001\n../000002")
    with pytest.raises(DataError, match=r"mine\.txt:2: .* not the name of a frame"):
        splits.split_frames(kitti, "mine")
