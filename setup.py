"""Adds `cfgs/` to the wheel as `pcdet/cfgs`. Nothing is compiled; the metadata is in pyproject.toml."""

from setuptools import find_packages, setup

setup(
    packages=[*find_packages(include=["pcdet*", "ops_cuda*"]), "pcdet.cfgs"],
    package_dir={"pcdet.cfgs": "cfgs"},
    package_data={"pcdet": ["py.typed"], "pcdet.models": ["starter.pth"], "pcdet.cfgs": ["*/*.yaml"]},
    include_package_data=False,
)
