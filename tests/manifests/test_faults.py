"""Mistakes that people make in manifests. Each case changes one thing in a valid pair of documents."""

import json

import kubernetes
import pytest

from joiner.kube import wire
from joiner.manifests import sources, tree
from joiner.manifests.findings import Findings, InvalidInputError, Place, Severity
from joiner.manifests.spelling import check_spelling
from tests.documents import cluster, node_pool, pod, read, read_text, spread

SOUND = """\
apiVersion: karpenter.sh/v1
kind: NodePool
metadata:
  name: default
spec:
  template:
    metadata:
      labels:
        team: web
    spec:
      nodeClassRef: {group: karpenter.k8s.aws, kind: EC2NodeClass, name: default}
      expireAfter: 720h
      requirements:
        - key: karpenter.k8s.aws/instance-family
          operator: In
          values: [m7i]
        - {key: karpenter.sh/capacity-type, operator: In, values: [spot]}
        - {key: karpenter.k8s.aws/instance-cpu, operator: Gt, values: ["2"]}
      taints:
        - key: dedicated
          value: web
          effect: NoSchedule
  limits: {cpu: 100}
  disruption:
    consolidationPolicy: WhenEmptyOrUnderutilized
    consolidateAfter: 0s
    budgets:
      - nodes: "5"
---
apiVersion: karpenter.k8s.aws/v1
kind: EC2NodeClass
metadata:
  name: default
spec:
  role: NodeRole
  amiSelectorTerms: [{alias: al2023@latest}]
  subnetSelectorTerms: [{tags: {tier: private}}]
  securityGroupSelectorTerms: [{name: nodes}]
  kubelet:
    maxPods: 58
"""


def changed(old, new):
    assert old in SOUND
    return SOUND.replace(old, new, 1)


def findings(text, severity):
    try:
        found = read_text(text).findings
    except InvalidInputError as error:
        found = error.findings
    return [str(each).removeprefix("<stdin>:") for each in found if each.severity is severity]


SAME_MEANING = {
    "CRLF": SOUND.replace("\n", "\r\n"),
    "BOM": "\ufeff" + SOUND,
    "two files with BOMs, joined": "\ufeff" + changed("---", "\ufeff---"),
    "UTF-16": SOUND.encode("utf-16"),
    "empty documents": "---\n# nothing\n---\n" + changed("---\n", "---\n---\n\n---\n") + "...\n---\n",
    "indented as a whole": "".join(line if line == "---\n" else "  " + line for line in SOUND.splitlines(True)),
    "anchors and merges": changed(
        "- {key: karpenter.sh/capacity-type, operator: In,",
        "- {<<: &in {operator: In, key: x}, key: karpenter.sh/capacity-type,",
    )
    .replace("name: default}", "name: *name}")
    .replace("  name: default", "  name: &name default", 1),
    "an export": changed(
        "  name: default\n",
        "  name: default\n  uid: abc\n  creationTimestamp: 2026-01-01T00:00:00Z\n  generation: 3\n"
        "  managedFields: [{manager: x}]\n  annotations: {karpenter.sh/nodepool-hash: '12'}\n",
    )
    + "status:\n  conditions: [{type: Ready}]\n",
    "a List in JSON": json.dumps({"apiVersion": "v1", "kind": "List", "items": read_text(SOUND).as_v1}, indent="\t"),
    "a null field": changed("  limits:", "  weight:\n  limits:"),
    "other objects": SOUND + "---\napiVersion: v1\nkind: Service\nmetadata: {name: web}\n",
}


@pytest.mark.parametrize("text", SAME_MEANING.values(), ids=SAME_MEANING)
def test_another_spelling_of_the_same_file_reads_the_same_with_no_warning(text):
    assert read_text(text).config == read_text(SOUND).config
    assert findings(text, Severity.WARNING) == []


@pytest.mark.parametrize(
    ("old", "new", "warning"),
    [
        ('["2"]', "[2]", '18: warning: spec.template.spec.requirements[2].values[0]: 2 is read as the text "2"'),
        ('"5"', "5", "28: warning: spec.disruption.budgets[0].nodes: 5 is read as the text"),
        ("[m7i]", "m7i", "16: warning: spec.template.spec.requirements[0].values: is read as a list of one item"),
        ("operator: In", "operator: in", "15: warning: spec.template.spec.requirements[0].operator: in is read as In"),
        ("maxPods: 58", 'maxPods: "58"', '40: warning: spec.kubelet.maxPods: "58" is read as a number'),
        (
            "- key: dedicated\n          value: web\n          effect: NoSchedule",
            "- dedicated=web:NoSchedule",
            "is read as key, value and effect",
        ),
        ("720h", "30d", "12: warning: spec.template.spec.expireAfter: 30d is read as 720h"),
        ("kind: NodePool", "kind: Nodepool", "2: warning: kind: Nodepool is read as NodePool"),
        (
            "karpenter.sh/v1",
            "karpenter.k8s.aws/v1",
            "1: warning: apiVersion: NodePool belongs to the group karpenter.sh",
        ),
        ("karpenter.sh/capacity-type", "karpenter.k8s.aws/capacity-type", "is read as karpenter.sh/capacity-type"),
        (
            "    metadata:\n      labels:\n        team: web\n    spec:\n",
            "    spec:\n      labels: {team: web}\n",
            "8: warning: spec.template.spec.labels: belongs under spec.template.metadata",
        ),
        ("WhenEmptyOrUnderutilized", "WhenUnderutilized", "v1 calls this WhenEmptyOrUnderutilized"),
        ("{cpu: 100}", "{resources: {cpu: 100}}", "23: warning: spec.limits.resources: is a Provisioner's way"),
        (
            "group: karpenter.k8s.aws, kind: EC2NodeClass, ",
            "",
            "11: warning: spec.template.spec.nodeClassRef: v1 wants group",
        ),
        (
            "  role: NodeRole\n",
            "  role: NodeRole\n  role: NodeRole\n",
            "36: warning: spec.role: duplicate key, with the same value as on line 35",
        ),
        ("amiSelectorTerms: [{alias: al2023@latest}]", "amiFamily: AL2023", "is read as [{alias: al2023@latest}]"),
        ("  role:", "  tags: {karpenter.sh/nodepool: x}\n  role:", "marks who owns an instance, and is not copied"),
    ],
)
def test_a_mistake_with_one_meaning_is_read_that_way_with_one_warning(old, new, warning):
    text = changed(old, new)

    (only,) = findings(text, Severity.WARNING)

    assert warning in only
    assert read_text(text).config == read_text(SOUND).config


@pytest.mark.parametrize("spelling", ["1.10", "007", "true", "yes", "No", "1e3", "0x1F"])
def test_an_unquoted_label_value_keeps_its_spelling(spelling):
    text = changed("team: web", f"team: {spelling}")

    assert read_text(text).config.pools[0].labels == {"team": spelling}
    assert "9: warning: spec.template.metadata.labels.team" in findings(text, Severity.WARNING)[0]


@pytest.mark.parametrize(
    ("old", "new", "warning"),
    [
        (
            "tier: private",
            'tier: "${TIER}"',
            "37: warning: spec.subnetSelectorTerms[0].tags.tier: ${TIER} is an unexpanded variable",
        ),
        (
            '- nodes: "5"',
            '- {nodes: "5", schedule: "0 9 * * mon-fri", duration: 8h}',
            "28: warning: spec.disruption.budgets[0]: outside its window this budget limits nothing",
        ),
        ("[m7i]", "[m7i, m7ii]", "no known instance type has m7ii; did you mean m7i?"),
        ("[m7i]", "[m42i]", "no instance type satisfies karpenter.k8s.aws/instance-family In [m42i]"),
        (
            "- {key: karpenter.sh/c",
            "- {key: node.kubernetes.io/instance-type, operator: In, values: [m7i.xlarge, c7i.xlarge]}\n"
            "        - {key: karpenter.sh/c",
            "c7i.xlarge can never match karpenter.k8s.aws/instance-family In [m7i]",
        ),
        ("EC2NodeClass, name: default", "EC2NodeClass, name: other", "there is no node class other"),
        (
            "  role:",
            "  blockDeviceMappings: [{deviceName: /dev/sda1, ebs: {volumeSize: 99Gi}}]\n  role:",
            "keeps pods on /dev/xvda",
        ),
        (SOUND, "# nothing", "there is no NodePool or node class"),
        (
            "al2023@latest",
            "al2@latest",
            "no AL2 images after Kubernetes 1.32; use `amiSelectorTerms: [{alias: al2023@latest}]`",
        ),
        ("  role:", "  capacityReservationSelectorTerms: [{ownerID: '1'}]\n  role:", "selects nothing"),
        ("  role:", "  amiFamily: Custom\n  role:", "register the taint karpenter.sh/unregistered:NoExecute"),
    ],
)
def test_what_is_valid_but_will_not_do_as_meant_gets_a_warning(old, new, warning):
    assert findings(changed(old, new), Severity.ERROR) == []
    assert warning in "\n".join(findings(changed(old, new), Severity.WARNING))


def in_class(text):
    return "  role:", f"  {text}\n  role:"


@pytest.mark.parametrize(
    ("old", "new", "error"),
    [
        (
            "requirements:",
            "requirments:",
            "13: error: spec.template.spec.requirments: unknown field; did you mean requirements?",
        ),
        (
            "maxPods",
            "maxpod",
            "40: error: spec.kubelet.maxpod: unknown field, or one that Joiner cannot plan for; did you mean maxPods?",
        ),
        (
            "  limits:",
            "  consolidateAfter: 1m\n  limits:",
            "23: error: spec.consolidateAfter: unknown field here; it belongs under spec.disruption",
        ),
        ("kind: NodePool", "kind: NodePol", "2: error: kind: 'NodePol' is unknown; did you mean NodePool?"),
        ("karpenter.sh/v1", "karpenter.sh/v2", "1: error: apiVersion: NodePool has no version 'v2'"),
        (
            "  limits: {cpu: 100}\n",
            "  limits: {cpu: 100}\n  limits: {cpu: 5}\n",
            "24: error: spec.limits: duplicate key, first on line 23",
        ),
        ("---\n", "", "29: error: duplicate key apiVersion, first on line 1; put a --- line between documents"),
        ("  limits:", "\tlimits:", "23: error: this line is indented with a tab"),
        ("  limits:", "\u00a0\u00a0limits:", "23: error: this line is indented with no-break spaces"),
        ("kind: NodePool", "kind:\u00a0NodePool", "2: error: a no-break space follows"),
        ("apiVersion: karpenter.sh", "```yaml\napiVersion: karpenter.sh", "1: error: this is a Markdown code fence"),
        ("[m7i]", "[m7i", "17: error: not valid YAML"),
        ("team: web", "team: *absent", "9: error: *absent has no finished anchor"),
        ("team: web", "team: w\x07eb", "9: error: holds a control character"),
        (
            "value: web",
            "value: ${TEAM}",
            "21: error: spec.template.spec.taints[0].value: ${TEAM} is an unexpanded variable",
        ),
        ("[m7i]", "[${FAMILY}]", "${FAMILY} is an unexpanded variable"),
        ("NodeRole", '"NodeRole-${CLUSTER_NAME}"', "35: error: spec.role: ${CLUSTER_NAME} is an unexpanded variable"),
        (
            "team: web",
            "team: {{ .Values.team }}",
            "9: error: {{ .Values.team }} is a Helm template action; render it first",
        ),
        (
            "  limits:",
            "  {{- if .Values.limits }}\n  limits:",
            "23: error: {{- if .Values.limits }} is a Helm template action",
        ),
        (
            "tier: private",
            'tier: "{{ .Values.tier }}"',
            "37: error: spec.subnetSelectorTerms[0].tags.tier: {{ .Values.tier }} is a Helm",
        ),
        (
            "group: karpenter.k8s.aws, kind: EC2NodeClass",
            "group: eks.amazonaws.com, kind: NodeClass",
            "11: error: spec.template.spec.nodeClassRef: this pool is for EKS Auto Mode",
        ),
        (
            "  value: web\n          effect",
            "- value: web\n        - effect",
            'one taint is written as 3 list items; only its first line takes a dash:\n    - key: "dedicated"\n'
            '      value: "web"\n      effect: "NoSchedule"',
        ),
        ("value: web", "value: a'; reboot #", "is not a label or taint value"),
        ("NoSchedule", "NoScheduel", "Did you mean NoSchedule?"),
        ("EC2NodeClass, name: default", "EC2NodeClass, name: defalt", "did you mean default, which no pool uses?"),
        (
            "karpenter.k8s.aws/instance-family",
            "karpenter.k8s.io/instance-family",
            "did you mean karpenter.k8s.aws/instance-family?",
        ),
        (
            "karpenter.k8s.aws/instance-family",
            "kubernetes.io/instance-type",
            "did you mean node.kubernetes.io/instance-type?",
        ),
        ("karpenter.k8s.aws/instance-family", "kubernetes.io/architecture", "did you mean kubernetes.io/arch?"),
        (
            "karpenter.k8s.aws/instance-family",
            "topology.kubernetes.io/zones",
            "did you mean topology.kubernetes.io/zone?",
        ),
        (
            "karpenter.sh/capacity-type, operator: In, values: [spot]",
            "topology.kubernetes.io/zone, operator: In, values: [us-east-1]",
            "is a region",
        ),
        ("{cpu: 100}", "{memory: 1000}", "add a unit, as in 1000Gi"),
        (
            *in_class(
                "blockDeviceMappings: [{deviceName: xvda, ebs: {volumeSize: 9Gi, volumeType: gp2, throughput: 200}}]"
            ),
            "only for gp3",
        ),
        (*in_class("userData: '[settings.kubernetes]'"), "this is Bottlerocket's TOML"),
        (*in_class('userData: "kind: NodeConfig\\nspec: {kubelt: {}}"'), "did you mean kubelet?"),
        ("[spot]", "[ondemand]", "is never 'ondemand'; use spot or on-demand"),
        ("instance-family", "instance-famly", "did you mean karpenter.k8s.aws/instance-family?"),
        ('["2"]', '["2", "4"]', "Gt takes one whole number"),
        (
            '["2"]',
            '["9000"]',
            "18: error: spec.template.spec.requirements[2]: no instance type satisfies "
            "karpenter.k8s.aws/instance-cpu Gt [9000]",
        ),
        (
            "team: web",
            "kubernetes.io/arch: arm64",
            "no instance type satisfies karpenter.k8s.aws/instance-family In [m7i] and kubernetes.io/arch In [arm64]",
        ),
        ("karpenter.k8s.aws/instance-cpu, operator: Gt", "team, operator: In", "its nodes have team=web"),
        (
            "{cpu: 100}",
            "{cpus: 100}",
            "23: error: spec.limits.cpus: no node has this resource; did you mean cpu?",
        ),
        ("{cpu: 100}", "{memory: 100GB}", "'100GB' is not a quantity"),
        ('"5"', '"150%"', "is not a count or a percentage"),
        ('- nodes: "5"', '- {nodes: "5", schedule: "0 9 * * *"}', "a window needs both schedule and duration"),
        ('- nodes: "5"', '- {nodes: "5", schedule: "0 9 * * ? *", duration: 1h}', "write five fields"),
        ("  limits:", "  replicas: 3\n  limits:", "a pool with replicas takes no weight, and no limit but nodes"),
        ("  role: NodeRole\n", "", "34: error: spec.role: set role or instanceProfile"),
        ("NodeRole", "arn:aws:iam::1:role/x", "give the name alone"),
        ("{name: nodes}", "{name: nodes, id: sg-1}", "id must stand alone"),
        ("{tags: {tier: private}}", "{}", "this term selects nothing"),
        ("{alias: al2023@latest}", "{id: ami-1}", "spec.amiFamily: is required without an alias"),
        ("maxPods: 58", "evictionSoft: {memory.available: 1Gi}", "has no grace period"),
        ("maxPods: 58", "imageGCHighThresholdPercent: 70", "must exceed the low one (80)"),
        (*in_class("amiFamily: Bottlerocket"), "does not match the alias"),
        (*in_class("blockDeviceMappings: [{deviceName: /dev/xvda, ebs: {volumeSize: 100}}]"), "is not a volume size"),
        (
            *in_class("networkInterfaces: [{networkCardIndex: 0, deviceIndex: 1, interfaceType: efa-only}]"),
            "needs a primary",
        ),
        (
            *in_class(f"userData: '#!/bin/sh {'x' * 17000}'"),
            "35: error: spec.userData: is 17,010 bytes, and EC2 takes 16,384",
        ),
        (*in_class('userData: "kind: NodeConfig\\nspec: [\\n"'), "its NodeConfig is not valid YAML"),
        (
            "[{alias: al2023@latest}]",
            "[{alias: bottlerocket@latest}]\n  userData: echo hello",
            "Bottlerocket takes TOML",
        ),
    ],
    ids=lambda text: repr(text[:30]),
)
def test_any_other_mistake_is_refused_once_with_its_place_and_fix(old, new, error):
    (only,) = findings(changed(old, new), Severity.ERROR)

    assert error in only


def test_every_fault_is_reported_at_once():
    text = (
        changed("operator: In", "operator: Within")
        .replace("100}", "lots}")
        .replace("role:", "instanceProfile: a\n  role:")
    )
    text = (
        text.replace("maxPods: 58", "maxPods: many")
        + "---\nbroken: [\n---\napiVersion: v1\nkind: Pod\nmetadata: {name: a}\n"
    )

    assert [int(each.partition(":")[0]) for each in findings(text, Severity.ERROR)] == [15, 23, 35, 41, 43, 45]


def test_an_unknown_field_does_not_hide_that_no_type_satisfies_the_pool():
    assert (
        len(findings(changed('["2"]', '["9000"]').replace("  limits:", "  wieght: 1\n  limits:"), Severity.ERROR)) == 2
    )


@pytest.mark.parametrize(
    ("schema", "model"),
    [
        *((wire.WorkloadSpec, f"V1{kind}Spec") for kind in ("Deployment", "StatefulSet", "Job", "DaemonSet")),
        *(
            (getattr(wire, name), f"V1{name}")
            for name in ("PodSpec", "Container", "Volume", "NodeSpec", "PersistentVolumeSpec", "StorageClass")
        ),
        (wire.Metadata, "V1ObjectMeta"),
        (wire.VolumeClaimSpec, "V1PersistentVolumeClaimSpec"),
    ],
)
def test_no_real_kubernetes_field_is_taken_for_a_misspelling(schema, model):
    real, found = getattr(kubernetes.client, model).attribute_map.values(), Findings()

    check_spelling(tree.located(dict.fromkeys(real, "x"), Place("file")), schema, found)

    assert real
    assert list(found) == []


def test_two_different_objects_with_one_name_are_refused():
    assert "this name is taken at <stdin>:1" in findings(SOUND + "---\n" + changed("100", "7"), Severity.ERROR)[0]


@pytest.mark.parametrize(
    ("body", "error"),
    [
        (
            "containers:\n  - resources:\n      requests: {cpu: 1, memory: 2GB}",
            "7: error: spec.containers[0].resources.requests.memory: '2GB' is not a quantity",
        ),
        (
            "containers:\n  - resources:\n      request: {cpu: 1}",
            "7: error: spec.containers[0].resources.request: unknown field; did you mean requests?",
        ),
        ("containers: []\n  nodeSelector: {a: [b]}", "6: error: spec.nodeSelector.a: Expected str, got array"),
        (
            "containers: []\n  nodeSelecter: {a: b}",
            "6: error: spec.nodeSelecter: unknown field; did you mean nodeSelector?",
        ),
        ("priority: 1", "4: error: spec.containers: is required"),
    ],
)
def test_a_fault_in_a_workload_names_its_line_and_field(body, error):
    assert error in findings(f"apiVersion: v1\nkind: Pod\nmetadata: {{name: a}}\nspec:\n  {body}\n", Severity.ERROR)[0]


LAUGHS = "a0: &a0 [x]\n" + "".join(f"a{n}: &a{n} [{', '.join([f'*a{n - 1}'] * 9)}]\n" for n in range(1, 30))
CHAIN = "a0: &a0 [x]\n" + "".join(f"a{n}: &a{n} [*a{n - 1}]\n" for n in range(1, 2000))


@pytest.mark.parametrize(
    ("text", "error"),
    [
        ("[" * 100_000, "nested deeper than the limit of 64 levels"),
        (CHAIN, "nested deeper than the limit of 64 levels"),
        (LAUGHS, "aliases expand past the limit of 100,000 values"),
        ("a: &a [*a]", "has no finished anchor"),
        (b" " * (sources.MAX_FILE_MIB * 2**20 + 1), "larger than the limit of 32 MiB"),
        (b"a: 1\nb: \xff", "2: error: this is not UTF-8 text"),
    ],
    ids=["nesting", "nesting by alias", "alias expansion", "a cycle", "size", "encoding"],
)
def test_input_past_a_stated_limit_is_refused(text, error):
    (only,) = findings(text, Severity.ERROR)

    assert error in only


def test_a_pool_with_no_template_spec_is_repaired_like_any_other():
    misplaced = {"nodeClassRef": {"name": "default"}, "taints": ["dedicated=web:NoSchedule"]}
    spec = {"template": {"metadata": {"labels": {"team": "web"}}}, **misplaced, "disruption": {"expireAfter": "2h"}}
    in_place = spec | {"template": spec["template"] | {"spec": misplaced}}
    del in_place["nodeClassRef"], in_place["taints"]

    repaired, expected = (read(node_pool() | {"spec": each}).config.pools for each in (spec, in_place))

    assert (repaired, repaired[0].taints[0].value) == (expected, "web")


@pytest.mark.parametrize("order", [1, -1])
def test_a_cluster_of_another_api_group_may_have_the_same_name(order):
    database = cluster(instances=3) | {"apiVersion": "postgresql.cnpg.io/v1"}

    manifests = read(*[database, cluster(region="eu-west-1")][::order], node_pool())

    assert manifests.config.cluster.region == "eu-west-1"


@pytest.mark.parametrize("sound", ["cpu: 100", "expireAfter: 720h"])
def test_a_long_value_is_cut_short_in_its_message(sound):
    field, _, _ = sound.partition(":")

    with pytest.raises(InvalidInputError, match=f"{field}: 'x+") as refusal:
        read_text(changed(sound, f"{field}: {'x' * 70_000}"))

    assert len(str(refusal.value)) < 300


@pytest.mark.parametrize(
    ("field", "spec"),
    [
        ("whenUnsatisfiable", {"topologySpreadConstraints": [spread("a", whenUnsatisfiable="x" * 70_000)]}),
        ("requests.memory", {"memory": "x" * 70_000}),
    ],
    ids=["enum", "quantity"],
)
def test_a_long_value_in_a_pod_is_cut_short_in_its_message(field, spec):
    with pytest.raises(InvalidInputError, match=f"{field}: .*'x+") as refusal:
        read(node_pool(), pod("a", **spec))

    assert len(str(refusal.value)) < 300


@pytest.mark.parametrize(
    ("spec", "message"),
    [
        ({"otlp": {"endpoint": "prometheus:9090/v1/metrics"}}, "is not a URL"),
        ({"otlp": {"endpoint": "https://user:hunter2@host/v1/metrics"}}, "put them in headersParameter"),
        ({"otlp": {"endpoint": "https://host"}}, "has no path"),
        ({"otlp": {"endpoint": "http://host:4317/v1/metrics"}}, "OTLP over gRPC"),
        ({"otlp": {"endpoint": "http://host:99999/v1/metrics"}}, "out of range"),
        ({"tags": {"aws:owner": "me"}}, "no aws: prefix"),
        ({"tags": {"owner": "a,b"}}, "is not a tag's value"),
    ],
)
def test_a_fault_in_the_receiver_or_the_tags_is_named(spec, message):
    with pytest.raises(InvalidInputError, match=message) as refusal:
        read(cluster(**spec), node_pool())

    assert "hunter2" not in str(refusal.value)


def test_durations_take_days():
    pool = node_pool(template={"expireAfter": "1.5d30m"})

    manifests = read(cluster(rollout={"minImageAge": "7d"}), pool)

    assert manifests.config.cluster.rollout.min_image_age == 7 * 86400
    assert manifests.config.pools[0].expire_after == 36.5 * 3600
    assert [finding.message for finding in manifests.findings] == ["1.5d30m is read as 36h30m; write it that way"]
