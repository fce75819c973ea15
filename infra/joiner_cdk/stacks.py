"""The CDK app: one stack for each folder under `clusters/`."""

import re
import sys
from pathlib import Path
from typing import Any

from aws_cdk import App, Environment, Stack

from joiner.manifests.findings import InvalidInputError
from joiner_cdk.autoscaler import Joiner, read_folder
from joiner_local.conda import SetupError

FOLDER_NAME = r"[A-Za-z0-9-]{1,100}"  # as it becomes part of the stack's name


def synthesize(clusters: Path) -> None:
    """Synthesizes a stack named joiner-FOLDER for each folder in `clusters`.

    If any folder is invalid, exits the program with all the errors and no traceback.
    """
    folders = sorted(folder for folder in clusters.glob("[!.]*") if folder.is_dir())
    errors = [] if folders else [f"{clusters}: error: no cluster folder here; make one with joiner init"]
    for folder in folders:
        if not re.fullmatch(FOLDER_NAME, folder.name):
            errors.append(f"{folder}: error: this names a stack, so use only letters, digits and '-'")
        try:
            read_folder(folder)
        except InvalidInputError as error:
            errors.append(str(error))
    if errors:
        sys.exit("\n".join(errors))
    app = App()
    try:
        for folder in folders:
            add_stack(app, folder)
    except SetupError as error:
        sys.exit(f"error: {error}")
    app.synth()


def add_stack(app: Any, folder: Path, synthesizer: Any = None) -> Any:
    """Adds the stack for a cluster's folder to the app, and returns the stack."""
    cluster = read_folder(folder).cluster
    stack = Stack(
        app,
        f"joiner-{folder.name}",
        env=Environment(account=cluster.account, region=cluster.region),
        description=f"Joiner, for the EKS cluster {cluster.name}",
        synthesizer=synthesizer,
    )
    Joiner(stack, "Joiner", path=folder)
    return stack
