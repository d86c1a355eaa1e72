"""Runs `pcdet init` and `pcdet check` in this process."""

import json
from unittest import mock

from harness.runs import pcdet


def init(data, folder, *flags):
    """Writes a small config into `folder`, and returns its path."""
    config_file = folder / "my.yaml"
    result = pcdet("init", data, "--out", config_file, "--size", "small", *flags)
    assert result.status == 0, result.output
    return config_file


def problems(folder, *flags):
    """The kinds of the serious findings. Each must have a fix, and the exit status must say whether there is one."""
    report = folder / "findings.json"
    with mock.patch("pcdet.checks.check.draw_views"):  # drawing takes longer than checking
        result = pcdet("check", "--output_dir", folder, "--json", report, *flags)
    serious = [finding for finding in json.loads(report.read_text())["findings"] if finding["serious"]]
    assert result.status == bool(serious)
    assert all(finding["fix"] for finding in serious)
    return [finding["kind"] for finding in serious]
