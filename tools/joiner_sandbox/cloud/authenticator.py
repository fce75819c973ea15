"""EKS's token check: the token is a URL signed by a Lambda's role for this cluster."""

import base64
from urllib.parse import parse_qs, urlsplit

from botocore.auth import SigV4QueryAuth
from botocore.awsrequest import AWSRequest
from botocore.credentials import Credentials

from joiner.aws.clients import Json
from joiner_functions.routes import FUNCTIONS
from joiner_sandbox.environment import SECRET_KEY

PATH = "/sandbox/authenticate"


def review(cluster: str, request: Json) -> Json:
    """Each function's access key is its name, and its access entry gives it one group, or makes it an administrator."""
    function = _signer(cluster, request["spec"]["token"])
    status: Json = {"authenticated": False}
    if function in ("setup", "sandbox"):  # the second is the user
        status = {"authenticated": True, "user": {"username": function, "groups": ["system:masters"]}}
    elif function in FUNCTIONS and (group := FUNCTIONS[function].kubernetes_group):
        status = {"authenticated": True, "user": {"username": f"joiner-{function}", "groups": [group]}}
    return {"apiVersion": "authentication.k8s.io/v1", "kind": "TokenReview", "status": status}


def _signer(cluster: str, token: str) -> str | None:
    try:
        url, _, signature = (
            base64.urlsafe_b64decode(token.removeprefix("k8s-aws-v1.") + "==").decode().partition("&X-Amz-Signature=")
        )
        query = {name: values[0] for name, values in parse_qs(urlsplit(url).query).items()}
        access_key, _, region, service, _ = query["X-Amz-Credential"].split("/")
        request = AWSRequest("GET", url, headers={"x-k8s-aws-id": cluster})
        request.context["timestamp"] = query["X-Amz-Date"]
    except (ValueError, KeyError):
        return None
    signer = SigV4QueryAuth(Credentials(access_key, SECRET_KEY), service, region)
    expected = signer.signature(signer.string_to_sign(request, signer.canonical_request(request)), request)
    return access_key if (signature, service, query.get("Action")) == (expected, "sts", "GetCallerIdentity") else None
