"""Programs from conda-forge, fetched once into the user's cache."""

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
    pass


def cached(name: str, inputs: str, build: Callable[[Path], None]) -> Path:
    """A folder that `build` has filled. It is built once for equal `inputs`, and again if that was cut short."""
    root = Path(
        os.environ.get("JOINER_CACHE") or Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "joiner")
    )
    folder = root.resolve() / f"{name}-{hashlib.sha256(inputs.encode()).hexdigest()[:16]}"
    done = folder.with_suffix(".done")
    with _locked(folder.with_suffix(".lock")):
        if not (done.exists() and folder.exists()):
            done.unlink(missing_ok=True)
            shutil.rmtree(folder, ignore_errors=True)
            build(folder)
            done.touch()
    return folder


def programs(name: str, specs: Sequence[str]) -> Path:
    """The folder with these packages' executables."""
    return cached(name, " ".join(specs), lambda prefix: asyncio.run(_install(specs, prefix))) / "bin"


async def _install(specs: Sequence[str], prefix: Path) -> None:
    import rattler  # only on the first run

    print(f"Fetching {', '.join(specs)} from conda-forge into {prefix} (once)", file=sys.stderr)
    try:
        records = await rattler.solve(["conda-forge"], specs, virtual_packages=rattler.VirtualPackage.detect())
        await rattler.install(records, prefix, show_progress=True)
    except Exception as error:  # rattler's errors share no base class
        raise SetupError(f"cannot fetch {', '.join(specs)} from conda-forge: {error}") from error


@contextlib.contextmanager
def _locked(path: Path) -> Iterator[None]:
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
