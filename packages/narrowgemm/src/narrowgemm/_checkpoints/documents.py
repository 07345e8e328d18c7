"""JSON files that people and other tools write: plans, configs and indexes."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

_LARGEST_BYTES = 100_000_000
_REQUIRED: Any = object()
_KINDS = {dict: "an object", list: "a list", str: "text", int: "a whole number", bool: "true or false"}


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    record: dict[str, Any] = {}
    for key, value in pairs:
        if key in record and record[key] != value:
            raise ValueError(f"{key!r} is given twice, with different values")
        record[key] = value
    return record


def read_json(path: Path) -> dict[str, Any]:
    if path.stat().st_size > _LARGEST_BYTES:
        raise ValueError(f"{str(path)!r} is over {_LARGEST_BYTES // 10**6} MB, too large for a JSON document")
    try:
        document = json.loads(path.read_bytes(), object_pairs_hook=_without_repeats)
    except json.JSONDecodeError as error:
        found = repr(error.doc[error.pos :][:20]) if error.doc[error.pos :] else "the end of the file"
        advice = "JSON has no comments, trailing commas or single quotes"
        raise ValueError(f"{str(path)!r} is not valid JSON: {error}, at {found}; {advice}") from None
    except (ValueError, RecursionError) as error:
        raise ValueError(f"{str(path)!r} is not valid JSON: {error}") from None
    if not isinstance(document, dict):
        raise ValueError(f"{str(path)!r} holds {json.dumps(document)[:40]}; it should hold a JSON object")
    return document


def field(record: Mapping[str, Any], key: str, kind: type, default: Any = _REQUIRED) -> Any:
    """`record[key]`, which must be a `kind`. A null counts as absent."""
    if not isinstance(record, Mapping):
        raise ValueError(f"the config has {record!r} where an object with {key!r} should be")
    value = record.get(key)
    if value is None and default is _REQUIRED:
        raise ValueError(f"the config lacks {key!r}")
    if value is not None and type(value) is not kind:
        raise ValueError(f"the config's {key!r} is {json.dumps(value)[:60]}; it should be {_KINDS[kind]}")
    return default if value is None else value


def names(record: Mapping[str, Any], key: str) -> list[str]:
    listed: list[str] = field(record, key, list, [])
    if not all(isinstance(name, str) for name in listed):
        raise ValueError(f"the config's {key!r} is {json.dumps(listed)[:60]}; it should be a list of names")
    return listed


def choice(record: Mapping[str, Any], key: str, options: tuple[str, ...]) -> str:
    """One of `options`, which are in lower case. The first is the default."""
    value: str = field(record, key, str, options[0])
    if value.lower() not in options:
        raise ValueError(f"the config's {key!r} is {value!r}; only {' and '.join(options)} can be read")
    return value.lower()
