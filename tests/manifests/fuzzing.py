"""Sound manifests, and random damage to their values and to their text."""

import copy
import json
import re

import yaml

from tests import documents as d
from tests.manifests import test_dialects as old
from tests.manifests.test_faults import SOUND
from tests.odd_objects import NODE_NAMES, OddObjects, quantity_text

SEEDS = {
    "v1": [*yaml.safe_load_all(SOUND)],
    "v1alpha5": [
        *old.LEGACY["inline provider"],
        old.provisioner("b", kubeletConfiguration=old.KUBELET, consolidation={"enabled": True}),
        old.template(),
    ],
    "v1beta1": old.LEGACY["v1beta1"],
    "others": [
        d.cluster(pools={"a": {"limits": {"cpu": 1}}}, triggers=["watch"]),
        d.deployment("web", 1),
        d.node("one"),
    ],
    **{name: d.example(name) for name in ("sleep", "commitments", "headroom", "rollout", "static-pool")},
}

_NUMBERS = (0, -1, 2**31, 2**63, 10**30, 0.5, -0.0, 1e-99, 1e99, "0", "1e99", "9" * 5000, "0" * 5000 + "1", "٣", "²")
_TEXTS = (
    *("", " ", "\x00", "\ud800", "é" * 300, "a" * 70_000, "a." * 3000, "../..", "*", "${X}", "{{ x }}", "[", "a=b:c"),
    *("0%", "101%", "1e9%", "nan%", "9" * 5000 + "%", "nan", "inf", "Never", "0s", "1ms", "9" * 400 + "h", "1h" * 3000),
    *("0 0 31 2 *", "* * * * *", "*/0 * * * *", "0 0 L * 5#9", "@every 1h", "TZ=Mars 0 0 * * *", "America", "24:00"),
    *("0000-01-01T00:00:00Z", "0001-01-01T00:00:00+23:00", "9999-12-31T23:59:59-23:00", "2027-02-30", "2027-01-01"),
    *("al2023@", "@latest", "[" * 3000, "a = " + "[" * 3000, "[settings]\nkubernetes = 1", '{"maxPods": 1e999}'),
    *('{"a":' * 900 + "1" + "}" * 900, 'MIME-Version: 1.0\nContent-Type: multipart/mixed; boundary="b"\n\n--b\n'),
)
_TOKENS = (
    *("&a ", "*a", "<<: *a\n", "<<: ", "!!binary ", "!!set ", "!x ", "? ", "- ", ": ", "---\n", "...\n", "|\n", ">9\n"),
    *("[", "]", "{", "}", '"', "'", "#", "\t", "\r", "\x85", "\u2028", "\ufeff", "\x00", "%TAG ! x\n", "%YAML 9.9\n"),
    *('"\\ud800"', '"\\U7fffffff"', "0x", "0_", "0o7", "1__", "-0", "1e99", ".inf", "~", "!<%ff> ", "[" * 200),
)


def paths(value, prefix=()):
    for key, item in value.items() if isinstance(value, dict) else enumerate(value):
        yield (*prefix, key)
        if isinstance(item, dict | list):
            yield from paths(item, (*prefix, key))


def holder_of(documents, path):
    for key in path[:-1]:
        documents = documents[key]
    return documents


def _seed_documents(chance):
    if chance.random() < 0.8:
        return json.loads(json.dumps(chance.choice(list(SEEDS.values()))))
    odd = OddObjects(chance)
    storage = [d.storage_class("disks", d.ZONES[0]), d.volume_claim("zonal", "disks")]
    return [d.node_pool(), d.node_class(), odd.pod("odd"), odd.node(NODE_NAMES[0]), odd.pod_budget("odd"), *storage]


def _damage_value(chance, documents):
    """Replaces, removes, renames or moves one field, or grafts in a field of any sound manifest."""
    path = chance.choice(list(paths(documents)))
    holder, key = holder_of(documents, path), path[-1]
    donor = chance.choice([documents, *SEEDS.values()])
    donor_path = chance.choice(list(paths(donor)))
    graft = copy.deepcopy(holder_of(donor, donor_path)[donor_path[-1]])
    action = chance.choice(["replace"] * 4 + ["remove", "rename", "lift", "graft", "graft"])
    if action == "replace" or len(path) == 1:
        choices = (chance.choice(_NUMBERS), chance.choice(_TEXTS), chance.choice(_TEXTS), quantity_text(chance), graft)
        holder[key] = chance.choice(choices)
    elif action == "remove" or isinstance(holder, list):
        del holder[key]
    elif action == "rename":
        holder[chance.choice([key.upper(), key[:-1], f"{key}.x", chance.choice(_TEXTS)[:500]])] = holder.pop(key)
    elif action == "graft":
        holder[str(donor_path[-1])] = graft
    elif isinstance(outer := holder_of(documents, path[:-1]), dict):
        outer[key] = holder.pop(key)


def _damage_text(chance, text):
    start = chance.choice([match.end() for match in re.finditer(r"^|: |\n *|.\b", text)])
    end = start + chance.choice([0, 0, 1, 5, 50])
    return text[:start] + chance.choice([chance.choice(_TOKENS), "", text[start:end] * 2]) + text[end:]


def damaged_input(chance):
    """Returns the bytes of sound manifests with a few faults in their values or their text."""
    documents = _seed_documents(chance)
    if chance.random() < 0.7:
        for _ in range(chance.choice([1, 1, 2, 4])):
            _damage_value(chance, documents)
        return "\n---\n".join(map(json.dumps, documents)).encode()
    text = d.as_yaml(*documents)
    for _ in range(chance.choice([1, 2, 4])):
        text = _damage_text(chance, text)
    return text.encode(chance.choice(["utf-8"] * 20 + ["utf-16", "latin-1"]), errors="replace")
