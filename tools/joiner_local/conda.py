"""Fetches programs from conda-forge into the user's cache, which also holds other folders that are built once."""

import asyncio
import contextlib
import fcntl
import hashlib
import os
import shutil
import sys
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path


class SetupError(Exception):
    """Something that Joiner needs on this machine could not be fetched, built or run. The message is for the user."""


def cached(name: str, inputs: str, build: Callable[[Path], None]) -> Path:
    """Returns a folder in the cache that `build` has filled.

    The folder is built once for each value of `inputs`, and again if that build was cut short. A file lock keeps two
    processes from building it at once.
    """
    folder = _cache_root().resolve() / f"{name}-{hashlib.sha256(inputs.encode()).hexdigest()[:16]}"
    done_marker = folder.with_suffix(".done")
    with _locked(folder.with_suffix(".lock")):
        if not (done_marker.exists() and folder.exists()):
            done_marker.unlink(missing_ok=True)
            shutil.rmtree(folder, ignore_errors=True)
            build(folder)
            done_marker.touch()
    return folder


def programs(name: str, specs: Sequence[str]) -> Path:
    """Returns the folder of executables of the conda packages in `specs`, which are installed on first use."""
    return cached(name, " ".join(specs), lambda prefix: asyncio.run(_install(specs, prefix))) / "bin"


def _cache_root() -> Path:
    if override := os.environ.get("JOINER_CACHE"):
        return Path(override)
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "joiner")


async def _install(specs: Sequence[str], prefix: Path) -> None:
    import rattler  # imported here because only the first run needs it

    print(f"Fetching {', '.join(specs)} from conda-forge into {prefix} (once)", file=sys.stderr)
    try:
        records = await rattler.solve(["conda-forge"], specs, virtual_packages=rattler.VirtualPackage.detect())
        await rattler.install(records, prefix, show_progress=True)
    except Exception as error:  # rattler's errors share no base class
        raise SetupError(f"cannot fetch {', '.join(specs)} from conda-forge: {error}") from error


@contextlib.contextmanager
def _locked(path: Path) -> Iterator[None]:
    """Holds an exclusive lock on the file, after waiting for any other process that has the lock."""
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        file = path.open("w")
    except OSError as error:
        raise SetupError(
            f"cannot write to {path.parent}: {error.strerror}; set JOINER_CACHE to another folder"
        ) from error
    with file:
        fcntl.flock(file, fcntl.LOCK_EX)
        yield
