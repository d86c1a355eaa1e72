"""Users' files become the same text, however they were saved. Python's codecs are the oracle."""

import pytest
from hypothesis import assume, given
from hypothesis import strategies as st

from pcdet.config import load_config
from pcdet.config.text import decode_text, read_text
from pcdet.errors import ConfigError

any_text = st.text(st.characters(exclude_categories=["Cs"], exclude_characters="\ufeff\0"))


@given(any_text, st.sampled_from(["utf-8", "utf-8-sig", "utf-16"]))
def test_unicode_is_read_exactly(text, encoding):
    assert decode_text(text.encode(encoding)) == text


@pytest.mark.parametrize("name", ["Fußgänger", "vélo", "é", "señal", "Lkw_groß 1 2 3", "œuf…"])
@pytest.mark.parametrize("encoding", ["utf-8", "cp1252"])
def test_short_western_names_are_not_taken_for_another_script(name, encoding):
    assert decode_text(name.encode(encoding)) == name


@given(st.binary().map(lambda data: b"name " + data))
def test_what_is_not_unicode_is_read_as_windows_1252(data):
    """A class name in a checkpoint must go on matching the label files that it came from."""
    assume("\ufffd" in data.decode("utf-8", errors="replace"))
    assume("\ufffd".encode() not in data)
    assert decode_text(data) == data.decode("cp1252", errors="replace")


@pytest.mark.parametrize(
    ("comment", "encoding"), [("点云范围 亖亜厖", "gbk"), ("点群の範囲、ボクセル", "shift_jis"), ("диапазон", "cp1251")]
)
def test_a_comment_in_another_encoding_does_no_harm(tmp_path, comment, encoding):
    path = tmp_path / "model.yaml"
    path.write_bytes(f"A: 1  # {comment}: 2\r\nB: [x]\r\n".encode(encoding))
    assert load_config(path) == {"A": 1, "B": ["x"]}


def test_a_binary_file_is_refused(tmp_path):
    (tmp_path / "a").write_bytes(bytes(range(256)))
    with pytest.raises(ConfigError, match="not a text file"):
        read_text(tmp_path / "a", ConfigError, max_bytes=256)
    with pytest.raises(ConfigError, match="limit for its kind is 255"):
        read_text(tmp_path / "a", ConfigError, max_bytes=255)
