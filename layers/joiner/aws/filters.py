"""A selector term as EC2 Describe filters."""

from joiner.aws.clients import Json
from joiner.model.config.node_class import Selector


def filters_for(selector: Selector, id_field: str, name_field: str) -> list[Json]:
    pairs = [(id_field, selector.id), (name_field, selector.name)]
    pairs += [("tag-key", key) if value == "*" else (f"tag:{key}", value) for key, value in selector.tags.items()]
    return [{"Name": name, "Values": [value]} for name, value in pairs if value]
