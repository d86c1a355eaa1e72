"""A machine on which Triton cannot build its C module gets one warning, with the fix."""

import sys
import sysconfig

import pytest
import torch

from pcdet.ops.backend import load_backend, serving_backend

pytest.importorskip("triton")

from triton.runtime.build import compile_module_from_src

import ops_cuda.convolution  # noqa: F401  (its kernels must be defined while the interpreter is on)


@pytest.fixture
def warning_on_a_gpu(monkeypatch, tmp_path, caplog):
    """A GPU whose driver starts as NVIDIA's does, with Triton's own build of a module that includes Python.h."""

    def build_driver():
        compile_module_from_src("#include <Python.h>", "driver_stub")

    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(sys.modules["triton.runtime.driver"], "_create_driver", build_driver)
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path))
    monkeypatch.delenv("TRITON_INTERPRET")
    monkeypatch.delenv("CC", raising=False)

    def warning():
        assert [serving_backend(torch.device("cuda")) for _ in range(2)] == ["torch", "torch"]
        [message] = caplog.messages
        return message

    load_backend.cache_clear()
    yield warning
    load_backend.cache_clear()


def test_no_compiler(warning_on_a_gpu, monkeypatch):
    monkeypatch.setenv("PATH", "")
    warning = warning_on_a_gpu()
    assert "Failed to find C compiler" in warning
    assert "apt install gcc" in warning


def test_no_headers(warning_on_a_gpu, monkeypatch, tmp_path):
    monkeypatch.setattr(sysconfig, "get_paths", lambda *_, **__: {"include": str(tmp_path)})
    assert f"python3.{sys.version_info.minor}-dev`" in warning_on_a_gpu()


@pytest.mark.parametrize(("platform", "fix"), [("linux", "install torch's build"), ("win32", "triton-windows")])
def test_no_triton(warning_on_a_gpu, monkeypatch, platform, fix):
    monkeypatch.setitem(sys.modules, "ops_cuda", None)
    monkeypatch.setattr(sys, "platform", platform)
    assert fix in warning_on_a_gpu()
