"""Reads a schema as Ollama does: an object that lists its keys gets no others.

Its clients leave `additionalProperties` out, and a small model would go on inventing keys.
"""

from collections.abc import Iterator
from typing import Any

from qspec_llm.server.fields import Json

NAMED_SCHEMAS = ("properties", "patternProperties", "$defs", "definitions")
INNER_SCHEMAS = ("items", "prefixItems", "additionalProperties", "anyOf", "oneOf")
ASKS_FOR_MORE = {"additionalProperties", "patternProperties", "propertyNames", "minProperties"}
JOINS = {"anyOf", "oneOf", "$ref"}


def closed(schema: Json) -> Json:
    """Changes `schema`, unless it joins objects, whose keys would then rule one another out."""
    parts = list(_parts(schema))
    if not any("allOf" in part or ("properties" in part and JOINS & part.keys()) for part in parts):
        for part in filter(_lists_all_keys, parts):
            part["additionalProperties"] = False
    return schema


def _lists_all_keys(schema: Json) -> bool:
    listed, required = schema.get("properties"), schema.get("required") or []
    if not (listed and isinstance(listed, dict) and isinstance(required, list)):
        return False
    known = all(isinstance(key, str) and key in listed for key in required)
    return known and not ASKS_FOR_MORE & schema.keys()


def _parts(schema: Any) -> Iterator[Json]:
    """Yields a schema and all those within it. The grammar tells of what is malformed."""
    if isinstance(schema, list):
        for member in schema:
            yield from _parts(member)
    elif isinstance(schema, dict):
        yield schema
        named = (schema[key] for key in NAMED_SCHEMAS if isinstance(schema.get(key), dict))
        yield from _parts([list(group.values()) for group in named])
        yield from _parts([schema.get(key) for key in INNER_SCHEMAS])
