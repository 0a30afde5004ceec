"""The subschemas of a JSON schema, and which of them describe no finite value."""

from collections import defaultdict
from collections.abc import Iterator
from typing import Any
from urllib.parse import unquote

Schema = dict[str, Any]

_MAPS = ("properties", "patternProperties", "$defs", "definitions")
_SINGLES_OR_LISTS = (
    *("allOf", "anyOf", "oneOf", "items", "prefixItems", "additionalItems"),
    *("additionalProperties", "unevaluatedProperties", "propertyNames"),
)


def as_list(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value]


def _children(schema: Schema) -> Iterator[Any]:
    for keyword, value in schema.items():
        if keyword in _MAPS and isinstance(value, dict):
            yield from value.values()
        elif keyword in _SINGLES_OR_LISTS:
            yield from as_list(value)


def _resolve(reference: Any, document: Schema) -> Any:
    """None unless it is a JSON pointer to something in the document."""
    if not isinstance(reference, str) or reference.partition("/")[0] != "#":
        return None
    place: Any = document
    for step in unquote(reference).split("/")[1:]:
        try:
            place = place[
                int(step) if isinstance(place, list) else step.replace("~1", "/").replace("~0", "~")
            ]
        except (LookupError, TypeError, ValueError):
            return None
    return place


def subschemas(root: Schema) -> list[tuple[Schema, Any]]:
    """Each with the target of its `$ref`, if that is known. Constants and annotations are not entered."""
    found: dict[int, tuple[Schema, Any]] = {}
    # Targets come last, so that a subschema is first met in the document that holds it.
    nested: list[tuple[Any, Schema]] = [(root, root)]
    targets: list[tuple[Any, Schema]] = []
    while nested or targets:
        schema, document = (nested or targets).pop()
        if isinstance(schema, dict) and id(schema) not in found:
            if isinstance(name := schema.get("$id"), str) and not name.startswith("#"):
                document = schema
            target = _resolve(schema.get("$ref"), document)
            found[id(schema)] = schema, target
            nested += [(child, document) for child in _children(schema)]
            targets.append((target, document))
    return list(found.values())


def _needs(schema: Schema, target: Any) -> Iterator[list[Any]]:
    """Groups of subschemas. A value of the schema holds, or is, a value of one from each group."""
    yield [target]
    yield from ([part] for part in as_list(schema.get("allOf")))
    yield from (as_list(schema[keyword]) for keyword in ("anyOf", "oneOf", "enum") if keyword in schema)
    types, properties, count = (
        as_list(schema.get("type")),
        schema.get("properties", {}),
        schema.get("minItems"),
    )
    if types == ["object"] and isinstance(properties, dict):
        others = None if "patternProperties" in schema else schema.get("additionalProperties")
        names = (name for name in as_list(schema.get("required")) if isinstance(name, str))
        yield from ([properties.get(name, others)] for name in names)
        if schema.get("minProperties"):
            yield [*properties.values(), others]
    if types == ["array"] and isinstance(count, int) and count > 0:
        items = [*as_list(schema.get("prefixItems", [])), *as_list(schema.get("items"))]
        yield from ([item] for item in items[:count])


def without_values(schemas: list[tuple[Schema, Any]]) -> set[int]:
    """The ids of those whose values would have to nest for ever, or to hold a value of `false`."""
    unmet: dict[int, set[int]] = {id(schema): set() for schema, _ in schemas}
    needed_by = defaultdict(list)
    for schema, target in schemas:
        for index, group in enumerate(_needs(schema, target)):
            # An enum's `false` is a value, not a schema.
            options = group if group is schema.get("enum") else [one for one in group if one is not False]
            if all(id(one) in unmet for one in options):
                unmet[id(schema)].add(index)
                for one in options:
                    needed_by[id(one)].append((id(schema), index))
    ready = [key for key, groups in unmet.items() if not groups]
    while ready:
        for key, index in needed_by.pop(ready.pop(), ()):
            unmet[key].discard(index)
            if not unmet[key]:
                ready.append(key)
    return {key for key, groups in unmet.items() if groups}
