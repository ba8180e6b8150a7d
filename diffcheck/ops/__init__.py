"""The catalogue. Importing a family registers its ops."""

import importlib
import pkgutil

from .declaration import CATALOGUE, Op, find_op

__all__ = ["CATALOGUE", "Op", "find_op"]

for _family in pkgutil.iter_modules(__path__):
    importlib.import_module(f"{__name__}.{_family.name}")
