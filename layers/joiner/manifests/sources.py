"""Reads the text of the files, folders and standard input that a command is given."""

import codecs
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import BinaryIO

from joiner.manifests.findings import Findings, Place

MAX_FILE_MIB = 32  # for all the files together
STDIN = "<stdin>"  # what findings call standard input
KUSTOMIZATION_NAMES = ("kustomization.yaml", "kustomization.yml", "Kustomization")
_MAX_FILE_BYTES = MAX_FILE_MIB * 2**20
_MANIFEST_SUFFIXES = (".yaml", ".yml", ".json")


def read_paths(
    paths: Sequence[str], stdin: BinaryIO | None, findings: Findings, stdin_name: str = STDIN
) -> Iterator[tuple[str, str]]:
    """Yields each file's name and text. The path "-" stands for `stdin`, and a file named twice is read once.

    Stops at the file with which the input becomes too large.
    """
    bytes_left = _MAX_FILE_BYTES
    for name, data in _contents(paths, stdin, findings, stdin_name):
        bytes_left -= len(data)
        if bytes_left < 0:
            message = f"the input is larger than the limit of {MAX_FILE_MIB} MiB; leave out what planning does not need"
            findings.error(Place(name), message)
            return
        text = _decode(name, data, findings)
        if text is not None:
            yield name, text


def _contents(
    paths: Sequence[str], stdin: BinaryIO | None, findings: Findings, stdin_name: str
) -> Iterator[tuple[str, bytes]]:
    """Yields each file's name and bytes, of which it reads just enough to tell that there are too many."""
    already_read: set[Path] = set()
    for path in dict.fromkeys(paths):
        if path == "-" and stdin is not None:
            yield stdin_name, stdin.read(_MAX_FILE_BYTES + 1)
            continue
        try:
            for file in _files_at(Path(path), findings):
                resolved = file.resolve()
                if resolved not in already_read:
                    already_read.add(resolved)
                    with file.open("rb") as stream:
                        yield str(file), stream.read(_MAX_FILE_BYTES + 1)
        except OSError as error:
            findings.error(Place(str(error.filename or path)), f"cannot be read: {error.strerror}; check the path")


def _files_at(path: Path, findings: Findings) -> list[Path]:
    """Returns the file itself, or a folder's YAML and JSON files at any depth, except hidden ones."""
    if not path.is_dir():
        return [path]
    files = []
    for file in sorted(path.rglob("*")):
        is_hidden = any(part.startswith(".") for part in file.relative_to(path).parts)
        has_known_name = file.suffix.lower() in _MANIFEST_SUFFIXES or file.name in KUSTOMIZATION_NAMES
        if has_known_name and not file.is_dir() and not is_hidden:
            files.append(file)
    if not files:
        findings.error(Place(str(path)), "this folder holds no .yaml, .yml or .json file")
    return files


def _decode(name: str, data: bytes, findings: Findings) -> str | None:
    """Decodes UTF-8, or the UTF-16 that Windows PowerShell's `>` writes, into text with Unix line endings."""
    encoding = "utf-16" if data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)) else "utf-8-sig"
    try:
        return data.decode(encoding).replace("\r\n", "\n").replace("\r", "\n")
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        findings.error(Place(name, line), "this is not UTF-8 text; save it as UTF-8")
        return None
