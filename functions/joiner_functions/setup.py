"""The setup Lambda, behind the stack's custom resource."""

import json
import urllib.request

import msgspec
from msgspec import Struct

from joiner.model.events import MalformedEventError
from joiner.workflows import setup
from joiner.workflows.runtime.runtime import Runtime
from joiner_functions.invocation import invocation
from joiner_functions.routes import KEEP_ACTIVE
from joiner_functions.wiring import Context


class _Request(Struct, rename="pascal"):
    """CloudFormation's request to a custom resource."""

    request_type: str
    stack_id: str
    request_id: str
    logical_resource_id: str
    resource_properties: dict[str, object]
    response_url: str = msgspec.field(name="ResponseURL")
    physical_resource_id: str = "never-installed"


def handler(payload: object, context: Context) -> None:
    if payload == KEEP_ACTIVE:
        return
    with invocation("setup", context) as runtime:
        try:
            request = msgspec.convert(payload, _Request)
        except msgspec.ValidationError as error:
            raise MalformedEventError(str(error)) from None
        try:
            resource_id = _carry_out(runtime, request)
            _respond(request, "SUCCESS", resource_id, reason="")
        except setup.NodesRemainError as error:
            _respond(request, "FAILED", request.physical_resource_id, str(error))
        except Exception as error:  # without a response, CloudFormation would wait for an hour
            advice = "A private or allow-listed API endpoint needs `network` in the Cluster; joiner doctor says more."
            _respond(request, "FAILED", request.physical_resource_id, f"{str(error)[:1000]}. {advice}")


def _carry_out(runtime: Runtime, request: _Request) -> str:
    """Installs or removes Joiner's part of the cluster, and returns the custom resource's physical id.

    Deleting a resource that failed to install, or that was for another cluster, does nothing.
    """
    installed_id = f"joiner-{runtime.settings.cluster}"
    if request.request_type != "Delete":
        properties = request.resource_properties
        setup.install(
            runtime,
            applies_rbac=bool(properties.get("Rbac")),
            adds_definitions=bool(properties.get("Crds")),
            rules=json.loads(str(properties.get("Grants", "{}"))),
            binds_pods=bool(properties.get("Bind")),
        )
        if request.request_type == "Create":
            setup.send_first_heartbeats(runtime)
        return installed_id
    if request.physical_resource_id == installed_id:
        setup.remove(runtime)
    return request.physical_resource_id


def _respond(request: _Request, status: str, resource_id: str, reason: str) -> None:
    """Tells CloudFormation how the request ended."""
    body = {
        "Status": status,
        "Reason": reason,
        "PhysicalResourceId": resource_id,
        "StackId": request.stack_id,
        "RequestId": request.request_id,
        "LogicalResourceId": request.logical_resource_id,
    }
    # The URL is signed for an empty content type.
    put = urllib.request.Request(request.response_url, json.dumps(body).encode(), {"Content-Type": ""}, method="PUT")
    urllib.request.urlopen(put, timeout=20).close()
