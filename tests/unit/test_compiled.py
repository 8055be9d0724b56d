"""The rules for the modules that `hatch_build.py` compiles, where the compiler does not check them."""

import importlib
import pkgutil
import tomllib
from pathlib import Path

import etcd_retry_proxy

BUILD = tomllib.loads((Path(__file__).parents[2] / "pyproject.toml").read_text())["tool"]["hatch"]["build"]
COMPILED = {
    f"etcd_retry_proxy.{name.replace('/', '.')}"
    for name in BUILD["targets"]["wheel"]["hooks"]["custom"]["modules"]
}


def test_every_subclass_of_a_compiled_class_is_compiled():
    """Any other could be defined, but its first instance would be an error."""
    modules = [
        importlib.import_module(found.name)
        for found in pkgutil.walk_packages(etcd_retry_proxy.__path__, "etcd_retry_proxy.")
        if "__" not in found.name
    ]
    subclasses = {
        kind
        for module in modules
        for kind in vars(module).values()
        if isinstance(kind, type) and any(base.__module__ in COMPILED for base in kind.__mro__[1:])
    }
    assert subclasses
    assert [kind for kind in subclasses if kind.__module__ not in COMPILED] == []
