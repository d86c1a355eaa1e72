import sys

from harness.runs import pcdet


def test_without_rerun_the_extra_is_named(own_data, monkeypatch):
    monkeypatch.setitem(sys.modules, "rerun", None)
    assert "pip install 'pcdet[viewer]'" in pcdet("show", own_data, "--viewer").output
