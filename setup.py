"""Finds the packages. All else is in pyproject.toml, whose `packages.find` cannot put a prefix before their names."""

from setuptools import find_packages, setup

setup(
    package_dir={"safegrad": "."},
    # Folders without an `__init__.py`, such as tests/, examples/ and bench/, are not found.
    packages=["safegrad", *(f"safegrad.{name}" for name in find_packages())],
    # Keeps this file out of the wheel.
    script_name="setup.py",
)
