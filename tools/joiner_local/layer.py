"""Builds the Lambda layer and the handlers' package, without Docker, once for each content hash."""

import hashlib
import importlib.resources
import os
import shutil
import subprocess
import sys
from pathlib import Path

from uv import find_uv_bin

from joiner_local import conda

PYTHON = "3.13"
ARM64 = "aarch64-manylinux_2_34"  # an older tag would silently pick old builds of numpy and highspy

# Folders that are deleted from the layer, which would otherwise be at Lambda's limit of 250 MB. The packages on the
# second line serve only the asyncio variant of the Kubernetes client.
_UNUSED_FOLDERS = (
    *("bin", "kubernetes/aio", "numpy/**/tests", "numpy/_core/include", "numpy/f2py"),
    *("aiohttp*", "aiosignal*", "aiohappyeyeballs*", "frozenlist*", "multidict*", "propcache*", "yarl*"),
)
# botocore's models of all other services are deleted too.
_AWS_SERVICES = ("arc-zonal-shift", "dynamodb", "ec2", "eks", "events", "iam", "pricing", "s3", "ssm", "sts")


def layer(platform: str = ARM64) -> Path:
    """Returns the layer's folder: the `joiner` package and its locked libraries, compiled to bytecode."""
    source = _package_folder("joiner")
    lock = source / "requirements.lock"
    # The libraries are cached apart from Joiner's code, which changes far more often.
    recipe = f"{platform} {lock.read_text()} {Path(__file__).read_text()}"
    libraries = conda.cached("libraries", recipe, lambda folder: _install_libraries(lock, platform, folder / "python"))

    def build(folder: Path) -> None:
        shutil.copytree(libraries, folder, copy_function=_link_or_copy)
        _add_package(source, folder / "python", "/opt/python")
        _make_world_readable(folder)

    return conda.cached("layer", recipe + _digest(source), build)


def handlers() -> Path:
    """Returns the folder that is every function's code: the `joiner_functions` package, compiled to bytecode."""
    source = _package_folder("joiner_functions")

    def build(folder: Path) -> None:
        _add_package(source, folder, "/var/task")
        _make_world_readable(folder)

    return conda.cached("handlers", Path(__file__).read_text() + _digest(source), build)


def _package_folder(name: str) -> Path:
    return Path(str(importlib.resources.files(name)))


def _install_libraries(lock: Path, platform: str, target: Path) -> None:
    """Installs the locked libraries for Lambda's platform into `target`, less the parts that Joiner never uses."""
    print("Building the Lambda layer's libraries (once)", file=sys.stderr)
    install = ("pip", "install", "--quiet", "--requirement", lock, "--target", target, "--link-mode", "copy")
    for_lambda = ("--python", sys.executable, "--python-version", PYTHON, "--python-platform", platform)
    _run(find_uv_bin(), *install, *for_lambda, "--only-binary", ":all:")
    unused = [path for pattern in _UNUSED_FOLDERS for path in target.glob(pattern)]
    unused += [path for path in (target / "botocore" / "data").iterdir() if path.name not in _AWS_SERVICES]
    for path in filter(Path.is_dir, unused):
        shutil.rmtree(path)
    _compile(target, target, "/opt/python")


def _add_package(source: Path, root: Path, deployed_root: str) -> None:
    shutil.copytree(source, root / source.name, ignore=shutil.ignore_patterns("__pycache__"))
    _compile(root / source.name, root, deployed_root)


def _compile(folder: Path, root: Path, deployed_root: str) -> None:
    """Compiles `folder` with Lambda's version of Python. Tracebacks show `deployed_root` in place of `root`.

    Lambda's file system is read-only, so without bytecode every cold start would compile everything.
    """
    is_lambda_python = sys.implementation.name == "cpython" and sys.version.startswith(PYTHON + ".")
    python = sys.executable if is_lambda_python else conda.programs("python", [f"python={PYTHON}"]) / "python"
    # Unchecked hashes keep the bytecode valid whatever dates the zip file gives the sources.
    options = ("-q", "-j0", "--invalidation-mode", "unchecked-hash", "-s", root, "-p", deployed_root)
    _run(python, "-I", "-m", "compileall", *options, folder)


def _make_world_readable(folder: Path) -> None:
    """Sets the modes that Lambda needs, whatever the umask. The CDK keeps modes, and Lambda runs as another user."""
    for path in (folder, *folder.rglob("*")):
        path.chmod(0o755 if path.is_dir() else 0o644)


def _run(*command: str | Path) -> None:
    result = subprocess.run(command, capture_output=True, text=True, check=False)
    if result.returncode:
        raise conda.SetupError(f"cannot build the Lambda layer: {(result.stderr or result.stdout)[-2000:]}")


def _link_or_copy(source: str, target: str) -> None:
    try:
        os.link(source, target)
    except OSError:
        shutil.copy2(source, target)


def _digest(package: Path) -> str:
    """Returns a hash of the names and contents of the package's files."""
    digest = hashlib.sha256()
    for file in sorted(package.rglob("*")):
        if file.is_file() and "__pycache__" not in file.parts:
            digest.update(f"{file.relative_to(package)}\0".encode() + file.read_bytes())
    return digest.hexdigest()
