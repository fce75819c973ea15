"""The audit Lambda, which turns batches of the EKS audit log into wake-up events."""

from joiner.workflows.triggers import audit
from joiner_functions.invocation import invocation
from joiner_functions.routes import KEEP_ACTIVE
from joiner_functions.wiring import Context


def handler(payload: object, context: Context) -> None:
    if payload == KEEP_ACTIVE:
        return
    with invocation("audit", context) as runtime:
        audit.run(runtime, payload)
