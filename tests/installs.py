"""Joiner as users install it. It takes some minutes, so `make packaging` runs it, and `make test` does not."""

import os
import subprocess
import sys

import pytest
from uv import find_uv_bin

from tests.stacks import ROOT


def run(folder, *command, **variables):
    result = subprocess.run(
        command, cwd=folder, env=os.environ | variables, capture_output=True, text=True, check=False
    )
    assert result.returncode == 0, result.stderr
    return result.stdout


@pytest.mark.parametrize("source", ["wheel", "git"])
def test_an_install_outside_the_checkout_runs_the_demo_and_goes_from_init_to_a_template(tmp_path, source):
    """The git URL installs the last commit."""
    uv, programs = find_uv_bin(), tmp_path / "venv/bin"
    if source == "wheel":
        run(ROOT, uv, "build", "--wheel", "--out-dir", tmp_path)
    wanted = next(tmp_path.glob("*.whl")).as_uri() if source == "wheel" else f"git+{ROOT.as_uri()}"
    run(tmp_path, uv, "venv", "--python", sys.executable, "venv")
    run(tmp_path, uv, "pip", "install", "--python", programs / "python", f"eks-joiner @ {wanted}")

    assert "The whole demo" in run(tmp_path, programs / "joiner", "demo")
    run(tmp_path, programs / "joiner", "init", "prod", "--offline")
    run(tmp_path, programs / "python", "app.py", CDK_OUTDIR="out")

    assert (tmp_path / "out/joiner-prod.template.json").exists()
    assert (tmp_path / "requirements.txt").read_text().startswith(f"eks-joiner @ {wanted}")
