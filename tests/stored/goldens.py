"""The golden files, and just enough of AWS to pass them through the real readers and writers.

The files hold what a release wrote. Add a folder for a new format; never edit or regenerate one. Every field has a
value other than its default somewhere, as a field that has lost its stored name reads as its default without an error.
"""

import gzip
import io
import json
from pathlib import Path

FOLDER = Path(__file__).with_name("format_1")


def golden(name):
    return json.loads((FOLDER / f"{name}.json").read_text())


def leaves(value, path=""):
    """Returns each leaf value as JSON text, by its path, so that a failure names the key and true is not 1."""
    if isinstance(value, dict):
        return {at: leaf for key, each in value.items() for at, leaf in leaves(each, f"{path}/{key}").items()}
    if isinstance(value, list):
        inner = leaves(dict(enumerate(value)), path)
        return {path: f"{len(value)} elements", **inner}
    return {path: json.dumps(float(value) if type(value) is int else value)}


def lost(stored, written):
    """Returns each stored value that has not come back, beside what came instead. A later release may add keys."""
    found = leaves(written)
    return {path: (leaf, found.get(path)) for path, leaf in leaves(stored).items() if found.get(path) != leaf}


class FakeBucket:
    def __init__(self, key=None, body=None):
        data = json.dumps(body).encode()
        self._objects = {key: gzip.compress(data) if key.endswith(".gz") else data} if key else {}
        self.written = []

    def call(self, service, operation, **parameters):
        if operation == "get_object":
            return {"Body": io.BytesIO(self._objects[parameters["Key"]])}
        assert (service, operation) == ("s3", "put_object")
        self.written.append({"key": parameters["Key"], "body": json.loads(gzip.decompress(parameters["Body"]))})
        return {}


class FakeTable:
    def __init__(self, items=()):
        self._items, self.puts = list(items), []

    def collect(self, *_, **__):
        return self._items

    def call(self, service, operation, **parameters):
        assert (service, operation) == ("dynamodb", "transact_write_items")
        self.puts += [each["Put"] for each in parameters["TransactItems"]]
        return {}
