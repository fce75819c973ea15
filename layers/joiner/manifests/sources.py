"""Paths into text: files, folders and standard input."""

import codecs
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import BinaryIO

from joiner.manifests.findings import Findings, Place

MAX_FILE_MIB = 32
STDIN = "<stdin>"
_SUFFIXES = (".yaml", ".yml", ".json")


def read_paths(
    paths: Sequence[str], stdin: BinaryIO | None, findings: Findings, stdin_name: str = STDIN
) -> Iterator[tuple[str, str]]:
    """Each file's name and text. A file named twice is read once."""
    seen: set[Path] = set()
    for given in dict.fromkeys(paths):
        if given == "-" and stdin is not None:
            yield from _read(stdin_name, stdin, findings)
            continue
        try:
            for file in _files(Path(given), findings):
                if (real := file.resolve()) not in seen:
                    seen.add(real)
                    with file.open("rb") as stream:
                        yield from _read(str(file), stream, findings)
        except OSError as error:
            findings.error(Place(str(error.filename or given)), f"cannot be read: {error.strerror}; check the path")


def decode_text(name: str, data: bytes, findings: Findings) -> str | None:
    """UTF-8, or the UTF-16 that Windows PowerShell's `>` writes."""
    encoding = "utf-16" if data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)) else "utf-8-sig"
    try:
        return data.decode(encoding).replace("\r\n", "\n").replace("\r", "\n")
    except UnicodeDecodeError as error:
        findings.error(Place(name, data.count(b"\n", 0, error.start) + 1), "this is not UTF-8 text; save it as UTF-8")
        return None


def _files(path: Path, findings: Findings) -> list[Path]:
    if not path.is_dir():
        return [path]
    found = [
        file
        for file in sorted(path.rglob("*"))
        if file.suffix.lower() in _SUFFIXES
        and not file.is_dir()
        and not any(part.startswith(".") for part in file.relative_to(path).parts)
    ]
    if not found:
        findings.error(Place(str(path)), "this folder holds no .yaml, .yml or .json file")
    return found


def _read(name: str, stream: BinaryIO, findings: Findings) -> Iterator[tuple[str, str]]:
    data = stream.read(MAX_FILE_MIB * 2**20 + 1)
    if len(data) > MAX_FILE_MIB * 2**20:
        findings.error(Place(name), f"larger than the limit of {MAX_FILE_MIB} MiB; split it into several files")
    elif (text := decode_text(name, data, findings)) is not None:
        yield name, text
