"""The check of `--html FILE`. It is made before the work starts, and not after a long run."""

from collections.abc import Iterable
from pathlib import Path

from joiner_cli.deployed import CommandError


def check_page_path(page: Path, inputs: Iterable[str | None]) -> None:
    """Raises CommandError if the page has no folder to go in, or would overwrite one of the command's inputs."""
    if page.is_dir() or not page.parent.is_dir():
        raise CommandError(f"cannot write {page}; give --html a file in a folder that exists")
    paths = [Path(name).resolve() for name in inputs if name]
    may_be_read_from_folder = page.suffix != ".html" and any(map(page.resolve().is_relative_to, paths))
    if page.exists() and (page.resolve() in paths or may_be_read_from_folder):
        raise CommandError(f"{page} is among the inputs, and would be overwritten; give --html another file")
