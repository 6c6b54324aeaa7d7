"""Reads messages as people write them in manifests: protobuf's JSON form, with units."""

import json
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any, TypeVar

from google.protobuf.descriptor import FieldDescriptor
from google.protobuf.message import Message

from . import _values, proto
from .errors import InvalidArgument

M = TypeVar("M", bound=Message)

Manifest = Mapping[str, Any] | proto.ActorTemplate | _values.LocalPath

MAX_FILE_BYTES = 4 << 20
_BOOLEANS = {"true": True, "false": False}


def template(manifest: Manifest) -> proto.ActorTemplate:
    """Without the fields that the server sets."""
    result = proto.ActorTemplate()
    if isinstance(manifest, proto.ActorTemplate):
        result.CopyFrom(manifest)
    elif isinstance(manifest, Mapping):
        fill(result, manifest)
    else:
        try:
            fill(result, _read(Path(manifest)))
        except ValueError as error:
            raise InvalidArgument(f"{os.fspath(manifest)}: {error}") from None
    result.ClearField("status")
    result.metadata.CopyFrom(
        proto.ResourceMetadata(atespace=result.metadata.atespace, name=result.metadata.name)
    )
    return result


def fill(message: M, written: object, path: str = "") -> M:
    if not isinstance(written, Mapping):
        raise InvalidArgument(f"{path or 'the manifest'}: must be a mapping of fields")
    message.SetInParent()
    fields: dict[str, Any] = {
        name: it for it in message.DESCRIPTOR.fields for name in (it.name, it.json_name)
    }
    for key, value in written.items():
        where = f"{path}.{key}".lstrip(".")
        if key not in fields:
            import difflib

            guesses = "".join(
                f"; did you mean {it}?" for it in difflib.get_close_matches(str(key), fields, 1)
            )
            raise InvalidArgument(f"{where}: unknown field{guesses}")
        if value is not None:
            _fill_field(message, fields[key], value, where)
    return message


def _fill_field(message: Message, field: Any, value: Any, where: str) -> None:
    target, kind = getattr(message, field.name), field.message_type
    if kind and kind.GetOptions().map_entry:
        if not isinstance(value, Mapping):
            raise InvalidArgument(f"{where}: must be a mapping")
        target.update(_values.strings(where, value))
    elif hasattr(target, "append"):
        if not isinstance(value, list | tuple):
            raise InvalidArgument(f"{where}: must be a list")
        for index, item in enumerate(value):
            if kind:
                fill(target.add(), item, f"{where}[{index}]")
            else:
                _set(target.append, field, item, f"{where}[{index}]")
    elif not kind:
        _set(lambda it: setattr(message, field.name, it), field, value, where)
    elif kind.full_name == "google.protobuf.Duration":
        _set(target.CopyFrom, field, value, where)
    # Only the server sets times.
    elif kind.full_name != "google.protobuf.Timestamp":
        fill(target, value, where)


def _set(store: Any, field: Any, value: Any, where: str) -> None:
    try:
        store(_convert(field, value))
    except (TypeError, ValueError) as error:
        raise InvalidArgument(f"{where}: {error}") from None


def _convert(field: Any, value: Any) -> object:
    if field.message_type:
        return _values.duration(value)
    if field.type == FieldDescriptor.TYPE_STRING:
        if not isinstance(value, str):
            raise TypeError("must be a string")
        return value
    if not isinstance(value, str):
        return value
    if field.enum_type:
        return _values.choice("it", value, {it.name: it.number for it in field.enum_type.values})
    if field.type == FieldDescriptor.TYPE_BOOL:
        return _values.choice("it", value.lower(), _BOOLEANS)
    if field.name.endswith("_bytes"):
        return _values.size(value)
    return int(value.removesuffix("m") if field.name == "cpu_millicores" else value)


def _read(path: Path) -> object:
    with path.open("rb") as file:
        data = file.read(MAX_FILE_BYTES + 1)
    if len(data) > MAX_FILE_BYTES:
        raise ValueError("a manifest has up to 4 MiB")
    text = data.decode("utf-8-sig")
    try:
        documents = [json.loads(text, parse_int=str, parse_float=str, object_pairs_hook=_distinct)]
    except json.JSONDecodeError:
        documents = _yaml_documents(text)
    if len(documents) == 1 and isinstance(documents[0], dict) and "actorTemplates" in documents[0]:
        documents = [documents[0]["actorTemplates"]]
    found = [it for each in documents for it in (each if isinstance(each, list) else [each]) if it]
    if len(found) != 1:
        raise ValueError(f"it holds {len(found)} templates, and must hold one")
    return found[0]


def _distinct(pairs: list[tuple[str, object]]) -> dict[str, object]:
    mapping: dict[str, object] = {}
    for key, value in pairs:
        if key in mapping:
            raise ValueError(f"{key} is given twice")
        mapping[key] = value
    return mapping


def _yaml_documents(text: str) -> list[Any]:
    import yaml

    def plain(node: yaml.Node) -> Any:
        """Text stays as typed: YAML's own rules would make 3.1 of `3.10`, and False of `no`."""
        if isinstance(node, yaml.MappingNode):
            return _distinct([(str(key.value), plain(value)) for key, value in node.value])
        if isinstance(node, yaml.SequenceNode):
            return [plain(item) for item in node.value]
        return None if node.tag == "tag:yaml.org,2002:null" else node.value

    try:
        return [plain(node) for node in yaml.compose_all(text, yaml.SafeLoader)]
    except (yaml.YAMLError, RecursionError) as error:
        raise ValueError(f"it is neither JSON nor YAML: {error}") from None
