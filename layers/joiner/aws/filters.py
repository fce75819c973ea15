"""Translating a node class's selector term into filters for EC2's Describe calls."""

from joiner.aws.clients import Json
from joiner.model.config.node_class import Selector


def filters_for(selector: Selector, id_field: str, name_field: str) -> list[Json]:
    """Returns the filters for the term's id, name and tags, leaving out whatever the term does not set.

    `id_field` and `name_field` are the filter names for the resource type, such as "image-id" and "name". A tag value
    of "*" matches any resource that has the key.
    """
    conditions = [(id_field, selector.id), (name_field, selector.name)]
    for key, value in selector.tags.items():
        if value == "*":
            conditions.append(("tag-key", key))
        else:
            conditions.append((f"tag:{key}", value))
    return [{"Name": name, "Values": [value]} for name, value in conditions if value]
