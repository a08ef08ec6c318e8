"""The extension for IPython and Jupyter. It takes the shell as it is given, and never imports IPython."""

from importlib import import_module
from typing import Any


def host(module: str) -> Any:
    """A module of `probe/hosts/kernel/`. Those import torch, which of all the CLI's processes only a kernel may do."""
    return import_module(f"...probe.hosts.kernel.{module}", __package__)
