import importlib
import sys

import pytest

from diffcheck.running import registry


@pytest.fixture(autouse=True)
def no_plugin_stays():
    before = dict(registry.backends())
    yield
    for name in registry.backends().keys() - before.keys():
        del registry.backends()[name]
    registry._entry_points.cache_clear()


@pytest.fixture
def plugin():
    sys.modules.pop("tiny_plugin", None)
    return importlib.import_module("tiny_plugin").Tiny


@pytest.fixture
def install(tmp_path, monkeypatch):
    """A package with one entry point, as pip leaves it."""

    def installed(name, target, source=None):
        (record := tmp_path / f"theirs_{name}-1.0.dist-info").mkdir()
        (record / "METADATA").write_text(f"Name: theirs-{name}\nVersion: 1.0\n")
        (record / "entry_points.txt").write_text(f"[diffcheck.backends]\n{name} = {target}\n")
        if source is not None:
            (tmp_path / f"{target.partition(':')[0]}.py").write_text(source)
        monkeypatch.syspath_prepend(tmp_path)
        monkeypatch.delitem(sys.modules, target.partition(":")[0], raising=False)
        registry._entry_points.cache_clear()

    return installed
