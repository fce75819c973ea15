"""Building the layer and the handlers' package."""

import os
import stat

import pytest

from joiner_local import conda, layer


@pytest.fixture
def strict_umask():
    previous = os.umask(0o077)
    yield
    os.umask(previous)


@pytest.mark.parametrize("build", [layer.layer, layer.handlers])
def test_lambdas_user_can_read_what_was_built_under_a_strict_umask(tmp_path, monkeypatch, strict_umask, build):
    def install_one_library(_lock, _platform, target):
        target.mkdir(parents=True)
        (target / "library.py").touch()

    python = conda.programs("python", [f"python={layer.PYTHON}"])
    monkeypatch.setattr(conda, "programs", lambda *_: python)
    monkeypatch.setattr(layer, "_install_libraries", install_one_library)
    monkeypatch.setenv("JOINER_CACHE", str(tmp_path))

    folder = build()

    modes = {(path.is_dir(), stat.S_IMODE(path.stat().st_mode)) for path in [folder, *folder.rglob("*")]}
    assert modes == {(True, 0o755), (False, 0o644)}
