"""Finding an EKS cluster's API server, and making tokens to authenticate to that server."""

import base64

from botocore.auth import SigV4QueryAuth
from botocore.awsrequest import AWSRequest

from joiner.aws.clients import Aws, Json
from joiner.model.config.cluster import ControlPlane, Scoring

TOKEN_PREFIX = "k8s-aws-v1."


def describe(aws: Aws, name: str) -> ControlPlane:
    """Returns the endpoint, certificate authority, network, version and scheduler's scoring of the named cluster."""
    cluster = aws.call("eks", "describe_cluster", name=name)["cluster"]
    network = cluster["kubernetesNetworkConfig"]
    return ControlPlane(
        name=name,
        endpoint=cluster["endpoint"],
        certificate_authority=cluster["certificateAuthority"]["data"],
        service_cidr=network["serviceIpv6Cidr" if network.get("ipFamily") == "ipv6" else "serviceIpv4Cidr"],
        version=cluster["version"],
        vpc=cluster["resourcesVpcConfig"]["vpcId"],
        arn=cluster["arn"],
        scoring=_scoring(cluster),
    )


def _scoring(cluster: Json) -> Scoring:
    """Returns the scheduler's scoring strategy. Whatever EKS leaves out has kube-scheduler's default."""
    strategy = cluster.get("kubeSchedulerConfig", {}).get("nodeResourcesFit", {}).get("scoringStrategy", {})
    weights = tuple((resource["name"], resource.get("weight", 1)) for resource in strategy.get("resources", ()))
    return Scoring(most_allocated=strategy.get("type") == "MostAllocated", weights=weights or Scoring().weights)


def token(aws: Aws, name: str) -> str:
    """Returns a bearer token for the named cluster's API server.

    The token is a presigned GetCallerIdentity URL, which the cluster calls to learn the caller's IAM identity. Signing
    needs no network call.
    """
    url = f"{aws.client('sts').meta.endpoint_url}/?Action=GetCallerIdentity&Version=2011-06-15"
    request = AWSRequest("GET", url, headers={"x-k8s-aws-id": name})
    credentials = aws.session.get_credentials().get_frozen_credentials()
    SigV4QueryAuth(credentials, "sts", aws.region, expires=60).add_auth(request)
    return TOKEN_PREFIX + base64.urlsafe_b64encode(request.url.encode()).decode().rstrip("=")
