"""Checks AWS calls against the synthesized IAM policies, as AWS documents it. moto would ignore conditions."""

import json
import re
from fnmatch import fnmatchcase

from joiner_sandbox.environment import ACCOUNT

STORE = "joiner-sandbox"
_WRITES = {"Put": "PutItem", "Delete": "DeleteItem", "ConditionCheck": "ConditionCheckItem"}
_ARNS = {
    "AWS::DynamoDB::Table": f"arn:aws:dynamodb:REGION:{ACCOUNT}:table/{STORE}",
    "AWS::S3::Bucket": f"arn:aws:s3:::{STORE}",
    "AWS::Events::EventBus": f"arn:aws:events:REGION:{ACCOUNT}:event-bus/{STORE}",
    "AWS::IAM::Role": f"arn:aws:iam::{ACCOUNT}:role/JoinerNodeRole",
}
_PSEUDO = {"AWS::Partition": "aws", "AWS::Region": "REGION", "AWS::AccountId": ACCOUNT}


class Policies:
    """The IAM policies of one stack of tests/stacks.py, with the sandbox's resources in place of the stack's."""

    def __init__(self, assembly, stack="test"):
        self._resources = json.loads((assembly / f"joiner-{stack}.template.json").read_text())["Resources"]
        properties = [(each["Type"], each.get("Properties")) for each in self._resources.values()]
        roles = {
            own["Role"]["Fn::GetAtt"][0]: own["Handler"].split(".")[1]
            for kind, own in properties
            if kind.endswith("::Function")
        }
        self.statements = {
            roles[own["Roles"][0]["Ref"]]: self._resolved(own["PolicyDocument"]["Statement"])
            for kind, own in properties
            if kind == "AWS::IAM::Policy" and own["Roles"][0]["Ref"] in roles
        }

    def denials(self, call, box):
        if call.answered or call.service == "kubernetes":
            return []
        function = call.invocation.function
        return [
            f"{function} may not {action} on {resource}"
            for action, resource, context in _needs(call, box)
            if not self.allows(function, action, resource, {"aws:RequestedRegion": "REGION", **context})
        ]

    def allows(self, function, action, resource, context):
        return any(
            each["Effect"] == "Allow"
            and any(fnmatchcase(action, pattern) for pattern in _listed(each["Action"]))
            and any(fnmatchcase(resource, pattern) for pattern in _listed(each["Resource"]))
            and each.get("Condition", {}).keys() <= {"StringEquals"}
            and all(
                context.get(key) in _listed(value)
                for key, value in each.get("Condition", {}).get("StringEquals", {}).items()
            )
            for each in self.statements[function]
        )

    def _resolved(self, value):
        match value:
            case {"Ref": name}:
                return _PSEUDO.get(name, name)
            case {"Fn::GetAtt": [name, _]}:
                suffix = "-history" if "History" in name else ""
                return _ARNS.get(self._resources[name]["Type"], name) + suffix
            case {"Fn::Sub": _}:
                return "CDK-ASSETS"
            case {"Fn::Join": [glue, parts]}:
                return re.sub(r"CDK-ASSETS/\w+\.json", f"{STORE}/config/*", glue.join(self._resolved(parts)))
            case dict():
                return {key: self._resolved(each) for key, each in value.items()}
            case list():
                return [self._resolved(each) for each in value]
        return value


def _listed(value):
    return value if isinstance(value, list) else [value]


def _arn(service, resource, account=ACCOUNT):
    return f"arn:aws:{service}:REGION:{account}:{resource}"


def _needs(call, box):
    """Each action, resource and request context that the call is checked for."""
    sent, operation = call.sent, call.name.partition(".")[2]
    match call.service:
        case "dynamodb":
            parts = [pair for each in sent.get("TransactItems", ()) for pair in each.items()] or [(operation, sent)]
            return [
                (f"dynamodb:{_WRITES.get(verb, verb)}", _arn("dynamodb", f"table/{own['TableName']}"), {})
                for verb, own in parts
            ]
        case "s3":
            return [(f"s3:{operation}", f"arn:aws:s3:::{sent['Bucket']}/{sent['Key']}", {})]
        case "eventbridge":
            return [
                (f"events:{operation}", _arn("events", f"event-bus/{each['EventBusName']}"), {})
                for each in sent["Entries"]
            ]
        case "eks":
            return [(f"eks:{operation}", _arn("eks", f"cluster/{sent['name']}"), {})]
        case "ssm" if operation == "GetParameter":
            return [("ssm:GetParameter", _arn("ssm", f"parameter{sent['Name']}"), {})]
        case "ssm":  # a class's own parameters are granted by name, which test_stack.py checks
            public = (name for name in sent["Names"] if name.startswith("/aws/service/"))
            return [(f"ssm:{operation}", _arn("ssm", f"parameter{name}", ""), {}) for name in public]
        case "arc-zonal-shift":
            arn = sent["resourceIdentifier"].replace(box.region, "REGION")
            return [(f"{call.service}:{operation}", "*", {"arc-zonal-shift:ResourceIdentifier": arn})]
        case "iam":
            role = f"arn:aws:iam::{ACCOUNT}:role/aws-service-role/{sent['AWSServiceName']}/AWSServiceRoleForEC2Spot"
            return [(f"iam:{operation}", role, {"iam:AWSServiceName": sent["AWSServiceName"]})]
        case "ec2" if not operation.startswith("Describe"):
            with box.account.lock:
                return list(_ec2_needs(operation, sent, box.account.ec2))
    return [(f"{call.service}:{operation}", "*", {})]


def _ec2_needs(operation, sent, ec2):
    def own_tags(resource):
        return {f"aws:ResourceTag/{tag['key']}": tag["value"] for tag in resource.get_tags()}

    def template(name):
        return ec2.launch_templates.get(ec2.launch_template_name_to_ids.get(name))

    if operation in ("TerminateInstances", "StartInstances", "StopInstances"):
        for name in sent["InstanceIds"]:
            yield f"ec2:{operation}", _arn("ec2", f"instance/{name}"), own_tags(ec2.get_instance(name))
    elif operation == "DeleteLaunchTemplate":
        for found in filter(None, [template(sent["LaunchTemplateName"])]):
            yield "ec2:DeleteLaunchTemplate", _arn("ec2", "launch-template/lt"), own_tags(found)
    elif operation == "CreateLaunchTemplate":
        yield from _created([operation], ["launch-template"], sent["TagSpecifications"])
    elif operation == "CreateFleet":
        for config in sent["LaunchTemplateConfigs"]:
            if found := template(config["LaunchTemplateSpecification"]["LaunchTemplateName"]):
                yield from _launch_needs(sent, config, found.get_version("1").data, own_tags(found))
    else:
        yield f"ec2:{operation}", "(a call that this check does not know)", {}


def _launch_needs(request, config, data, template_tags):
    """The permissions that CreateFleet needs. It runs its instances with the caller's rights."""
    actions, is_spot = ["CreateFleet", "RunInstances"], "SpotOptions" in request
    made = ["fleet", "instance", "volume", "network-interface", *["spot-instances-request"] * is_spot]
    yield from _created(actions, made, [*request["TagSpecifications"], *data["TagSpecifications"]])
    used = {_arn("ec2", f"subnet/{each['SubnetId']}") for each in config["Overrides"]}
    used |= {_arn("ec2", f"image/{each['ImageId']}", "") for each in config["Overrides"]}
    used |= {_arn("ec2", f"security-group/{group}") for each in data["NetworkInterfaces"] for group in each["Groups"]}
    used |= {_arn("ec2", "capacity-reservation/cr")} if "CapacityReservationSpecification" in data else set()
    used |= {_arn("ec2", "placement-group/pg")} if "GroupId" in data.get("Placement", {}) else set()
    for action in actions:
        yield from ((f"ec2:{action}", resource, {}) for resource in used)
        yield f"ec2:{action}", _arn("ec2", "launch-template/lt"), template_tags
    yield "iam:PassRole", _ARNS["AWS::IAM::Role"], {"iam:PassedToService": "ec2.amazonaws.com"}


def _created(actions, kinds, specifications):
    for kind in kinds:
        tags = (tag for each in specifications if each["ResourceType"] == kind for tag in each["Tags"])
        context = {f"aws:RequestTag/{tag['Key']}": tag["Value"] for tag in tags}
        for action in actions:
            yield f"ec2:{action}", _arn("ec2", f"{kind}/new"), context
            yield "ec2:CreateTags", _arn("ec2", f"{kind}/new"), context | {"ec2:CreateAction": action}
