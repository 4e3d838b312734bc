"""Seeded damage to files: to their bytes, to the fields of a protobuf, or to the values in JSON."""

import copy
import io
import json
import zipfile
from collections.abc import Iterator
from random import Random
from typing import Any

import numpy as np
import onnx

_SMALL = [-3, -2, -1, 0, 0, 1, 1, 2, 3, 4, 5, 7, 8, 16, 100]
_LARGE = [10**5, 2**31 - 1, 2**31, -(2**31), 2**40, 2**62, 2**63 - 1, -(2**63)]
_FLOATS = [0.0, -1.0, 0.5, 1e-30, 1e9, 1e38, float("inf"), float("-inf"), float("nan")]
_TEXTS = ["", "N", "a b", "../x", "\0", "é", "N*N*N", "N - 5", "N//0", "u0", "u1 + u2"]
_OPERATORS = sorted({schema.name for schema in onnx.defs.get_all_schemas() if not schema.domain})


def mutate_bytes(data: bytes, random: Random) -> bytes:
    result = bytearray(data)
    for _ in range(random.choice([1, 1, 2, 4])):
        place, length = random.randrange(len(result) + 1), random.randint(1, 8)
        match random.randrange(8):
            case 0:
                del result[place : place + random.choice([length, len(result)])]
            case 1:
                result[place:place] = random.randbytes(length)
            case 2:
                result[place : place + length] = b"\xff" * length
            case _:
                result[place : place + 1] = random.randbytes(1)
    return bytes(result)


def mutate_onnx(data: bytes, random: Random) -> bytes:
    """The result always parses, so the damage reaches the converters."""
    model = onnx.ModelProto.FromString(data)
    for _ in range(random.choice([1, 1, 2, 3])):
        messages = list(_messages(model))
        nodes = [x for x in messages if isinstance(x, onnx.NodeProto)]
        tensors = [x for x in messages if isinstance(x, onnx.TensorProto)]
        choice = random.random()
        if choice < 0.25 and tensors:
            _change_tensor(random.choice(tensors), random)
        elif choice < 0.5 and nodes:
            _change_node(random.choice(nodes), random)
        else:
            _change_field(random.choice(messages), [y for x in nodes for y in x.input], random)
    return bytes(model.SerializeToString())


def mutate_saved(data: bytes, random: Random) -> bytes:
    """The archive is written again with true checksums, so the damage reaches the reader."""
    with zipfile.ZipFile(io.BytesIO(data)) as archive:
        members = {name: archive.read(name) for name in archive.namelist()}
    if random.random() < 0.1:
        name = random.choice(list(members))
        members[name] = mutate_bytes(members[name], random)
    else:
        manifest = json.loads(members["model.json"])
        for _ in range(random.choice([1, 1, 2])):
            (_change_flow if random.random() < 0.2 else _change_json)(manifest, random)
        members["model.json"] = json.dumps(manifest).encode()
    with zipfile.ZipFile(file := io.BytesIO(), "w") as archive:
        for name, content in members.items():
            archive.writestr(zipfile.ZipInfo(name), content)
    return file.getvalue()


def _integer(random: Random) -> int:
    return random.choice(_SMALL if random.random() < 0.6 else _LARGE)


def _messages(message: Any) -> Iterator[Any]:
    yield message
    for field, value in message.ListFields():
        if field.message_type:
            for child in [value] if hasattr(value, "ListFields") else value:
                yield from _messages(child)


def _change_tensor(tensor: onnx.TensorProto, random: Random) -> None:
    try:
        array = onnx.numpy_helper.to_array(tensor).copy()
    except Exception:  # An earlier mutation has damaged it.
        return
    with np.errstate(all="ignore"):
        if array.size and array.dtype.kind in "iuf" and random.random() < 0.7:
            value = random.choice(_FLOATS) if array.dtype.kind == "f" else _integer(random)
            array.flat[random.randrange(array.size)] = np.array(value).astype(array.dtype)
        elif array.dtype.kind in "biuf":
            shape = random.choice([array.shape, (), (0,), (1,), (3,), (70,), (2, 2)])
            dtype = random.choice([array.dtype.name, "float32", "int64", "uint64", "bool"])
            array = np.resize(array, shape).astype(dtype)
    tensor.CopyFrom(onnx.numpy_helper.from_array(array, tensor.name))


def _change_node(node: onnx.NodeProto, random: Random) -> None:
    """Give it another operator, or set any attribute that its operator has."""
    formals: dict[str, Any] = {}
    if node.op_type in _OPERATORS:
        formals = onnx.defs.get_schema(node.op_type).attributes
    if not formals or random.random() < 0.15:
        node.op_type = random.choice(_OPERATORS)
        return
    name = random.choice(sorted(formals))
    count = random.choice([1, 2, 2, 4])
    values = {
        "INT": _integer(random),
        "INTS": [_integer(random) if random.random() < 0.5 else 1 for _ in range(count)],
        "FLOAT": random.choice(_FLOATS),
        "FLOATS": random.choices(_FLOATS, k=count),
    }
    value = values.get(formals[name].type.name, random.choice(_TEXTS))
    for old in [x for x in node.attribute if x.name == name]:
        node.attribute.remove(old)
    node.attribute.append(onnx.helper.make_attribute(name, value))


def _change_field(message: Any, names: list[str], random: Random) -> None:
    present = [field for field, _ in message.ListFields()]
    field = random.choice((random.random() < 0.85 and present) or list(message.DESCRIPTOR.fields))
    old = getattr(message, field.name)
    text = random.choice(_TEXTS + [name for name in names if isinstance(name, str)])
    new = {
        field.TYPE_STRING: text,
        field.TYPE_BYTES: text.encode(),
        field.TYPE_FLOAT: random.choice(_FLOATS),
        field.TYPE_DOUBLE: random.choice(_FLOATS),
    }.get(field.type, _integer(random))
    try:
        if hasattr(old, "append") and old:
            place = random.randrange(len(old))
            if (choice := random.random()) < 0.2:
                del old[place]
            elif choice < 0.4 or field.message_type:
                old.append(old[place])
            else:
                old[place] = new
        elif field.message_type or random.random() < 0.1:
            message.ClearField(field.name)
        elif hasattr(old, "append"):
            old.append(new)
        else:
            setattr(message, field.name, new)
    except ValueError:  # The field is too narrow for this number.
        message.ClearField(field.name)


def _places(value: Any) -> Iterator[tuple[Any, Any]]:
    if isinstance(value, dict | list):
        for key in list(value) if isinstance(value, dict) else range(len(value)):
            yield value, key
            yield from _places(value[key])


def _change_flow(manifest: Any, random: Random) -> None:
    """Rewire a branch or a loop, or misuse a size from data, and keep the form of the JSON."""
    records = manifest.get("operators")
    records = [x for x in records if isinstance(x, dict)] if isinstance(records, list) else []
    cuts = [x for x in records if x.get("sizes") or x.get("kind") in ("branch", "loop_end")]
    if not cuts:
        _change_json(manifest, random)
        return
    record, size = random.choice(cuts), f"u{random.randrange(5)}"
    match random.randrange(6):
        case 0:
            record["sizes"] = [size, f"u{random.randrange(5)}"][: random.randrange(3)]
        case 1:
            manifest["fixed"] = {size: _integer(random)}
        case 2:
            check = {"never_negative": [{"size": f"{size} - 1"}], "message": "it is empty"}
            manifest["checks"] = [{"value": random.randrange(len(records)), **check}]
        case 3:
            manifest["operators"].append({**record, "name": "again", "sizes": []})
            manifest["outputs"] = {str(x): random.randrange(2 * len(records)) for x in range(2)}
        case _:
            places = [(x, key) for x, key in _places(record.get("inputs")) if type(x[key]) is int]
            for parent, key in random.sample(places, min(len(places), 1)):
                parent[key] = random.randrange(max(parent[key], 0) + 3)


def _change_json(manifest: Any, random: Random) -> None:
    places = list(_places(manifest))
    numbers = [(x, key) for x, key in places if isinstance(x[key], int | float)]
    if (choice := random.random()) < 0.5 and numbers:
        parent, key = random.choice(numbers)
        parent[key] = random.choice(_FLOATS) if isinstance(parent[key], float) else _integer(random)
        return
    parent, key = random.choice(places)
    if choice < 0.6:
        del parent[key]
    elif choice < 0.7 and isinstance(parent, list):
        parent.append(copy.deepcopy(parent[key]))
    elif choice < 0.8:
        other, other_key = random.choice(places)
        parent[key] = copy.deepcopy(other[other_key])
    else:
        text = random.choice(_TEXTS)
        parent[key] = random.choice([None, True, 1.5, 10**30, [], {}, text, {"size": text}])
