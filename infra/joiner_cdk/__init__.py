"""Joiner as a CDK construct: `Joiner(scope, id, path="clusters/prod")`."""

import os
import shutil

from joiner_local import conda

# Importing the CDK library starts Node.js, so Node.js must be found or installed before the imports below.
if "JSII_NODE" not in os.environ and shutil.which("node") is None:
    os.environ["JSII_NODE"] = str(conda.programs("nodejs", ["nodejs=22"]) / "node")

from joiner_cdk.autoscaler import Joiner
from joiner_cdk.stacks import synthesize

__all__ = ["Joiner", "synthesize"]
