"""Machines that have a GPU and still cannot use it."""

import ctypes
import shutil
from types import SimpleNamespace

import pytest
import torch

from instep_core.errors import ConfigError
from instep_workers.hardware import devices


@pytest.fixture
def machine(monkeypatch):
    def give_version(pointer):
        pointer.contents.value = machine.driver

    machine = SimpleNamespace(driver=13000, programs={"gcc": "/usr/bin/gcc"})
    monkeypatch.setattr(ctypes, "CDLL", lambda _: SimpleNamespace(cuDriverGetVersion=give_version))
    monkeypatch.setattr(torch.version, "cuda", "13.2")
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    monkeypatch.setattr(shutil, "which", machine.programs.get)
    monkeypatch.delenv("CC", raising=False)
    return machine


def test_a_driver_must_have_torchs_major_version(machine):
    assert devices.resolve_device("cuda") == "cuda"
    machine.driver = 12080
    with pytest.raises(ConfigError, match=r"driver for CUDA 13\.2, and this one ends at CUDA 12"):
        devices.resolve_device("cuda")


def test_triton_needs_a_compiler(machine, monkeypatch):
    machine.programs.clear()
    with pytest.raises(ConfigError, match="no C compiler"):
        devices.resolve_device("cuda")
    monkeypatch.setenv("CC", "icx")
    assert devices.resolve_device("cuda") == "cuda"
