"""Compiled programs outlive the process."""

import os

import pytest

import diffcheck

jax = pytest.importorskip("jax")

from diffcheck.backends.jax import cache  # noqa: E402

SETTINGS = {
    "framework": "jax",
    "dtypes": "float32",
    "examples": 4,
    "limits": diffcheck.Limits(sizes={"...": 3}, ranks=1),
}


@pytest.fixture
def own_folder(tmp_path, monkeypatch):
    """As for a user who has set nothing."""
    before = jax.config.jax_compilation_cache_dir, jax.config.jax_persistent_cache_min_compile_time_secs
    monkeypatch.setattr("platformdirs.user_cache_path", lambda name: tmp_path / name)

    def use(folder, seconds):
        jax.config.update("jax_compilation_cache_dir", folder)
        jax.config.update("jax_persistent_cache_min_compile_time_secs", seconds)
        cache.compilation_cache.reset_cache()
        cache.own_folder.cache_clear()

    use(None, 1.0)
    yield tmp_path / "diffcheck"
    use(*before)


def test_a_second_check_compiles_nothing_but_an_edit_is_seen(own_folder):
    def programs():
        return set(own_folder.glob("*/*-cache"))

    def checked(gain):
        return diffcheck.check(lambda x: jax.numpy.tanh(x) * gain, "tanh", **SETTINGS)

    assert checked(1.0).ok and (first := programs())
    jax.clear_caches()
    assert checked(1.0).ok and programs() == first
    assert checked(1.1).findings and programs() > first


def test_the_users_own_programs_are_left_out_of_it(own_folder):
    diffcheck.check(lambda x: jax.numpy.tanh(x), "tanh", **SETTINGS)
    kept = set(own_folder.glob("*/*"))
    jax.jit(lambda x: x * 1234.5)(1.0)
    assert jax.config.jax_compilation_cache_dir is None and set(own_folder.glob("*/*")) == kept
    assert jax.config.jax_persistent_cache_min_compile_time_secs == 1


def test_a_damaged_program_or_folder_changes_no_verdict(own_folder):
    own_folder.write_text("no folder")
    assert diffcheck.check(lambda x: jax.numpy.sin(x), "sin", **SETTINGS).ok
    own_folder.unlink()
    cache.own_folder.cache_clear()
    assert diffcheck.check(lambda x: jax.numpy.cos(x), "cos", **SETTINGS).ok
    for each in sorted(own_folder.glob("*/*")) or pytest.fail("nothing was kept"):
        each.write_bytes(each.read_bytes()[:100])
    jax.clear_caches()
    assert diffcheck.check(lambda x: jax.numpy.cos(x), "cos", **SETTINGS).ok


def test_the_oldest_programs_give_way(tmp_path):
    for age, name in enumerate(("new-cache", "old-cache", "oldest-cache", "notes")):
        (tmp_path / name).write_bytes(bytes(100))
        os.utime(tmp_path / name, (0, 1000 - age))
    cache.trim(tmp_path, 150)
    assert sorted(os.listdir(tmp_path)) == ["new-cache", "notes"]
