"""Damaged files end in a result or in `cellgate.Error`. DAMAGED_COPIES sets how many are tried."""

import dataclasses
import json
import math
import os
import zlib

import numpy as np

import cellgate
from cellgate.formats.tflite.file import flatbuffer, schema
from cellgate.formats.tflite.file.codes import BUILTIN
from cellgate.formats.tflite.read import reader
from cellgate.formats.tflite.record import metadata
from cellgate.formats.tflite.write import writer
from harness import litert_models
from tests.support import damage

from . import control_flow, fused, operators, samples
from .saving import without_record

FLOATS = [0.0, -1.0, 0.5, 1e-40, 1e9, 3e38, math.inf, -math.inf, math.nan]
SMALL = list(range(-2, 12))
RANGES = {"?": 2, "b": 2**7, "B": 2**8}


def originals():
    everything = {"cifg": True, "peephole": True, "projection": True, "layer_norm": True}
    recurrent = [
        *(
            litert_models.build(kind, 3, 4, steps=2)
            for kind in ("float", "int8", "uint8", "hybrid")
        ),
        *(
            litert_models.build(kind, 3, 4, 2, op="step", **everything)
            for kind in ("float", "int8")
        ),
        fused.sequence(diagonal=True),
        fused.sequence("uint8", listed=True),
        fused.bidirectional(auxiliary="weighted", merge=True),
        control_flow.loop(),
        control_flow.loop("slice", "update"),
        control_flow.loop("square"),
        control_flow.loop("list", "list"),
        control_flow.branch("data"),
        control_flow.branch("input"),
        control_flow.running_total(),
        writer.write(samples.varied().graph, "cellgate"),
        without_record(writer.write(cellgate.load(fused.bidirectional()).graph)),
    ]
    plain = [operators.built(*case)[0] for case in operators.CASES]
    return [data for i, one in enumerate(plain) for data in (recurrent[i % len(recurrent)], one)]


def pick(rng, choices):
    return choices[rng.integers(len(choices))]


def changed(value, kind, rng):
    if isinstance(kind, list):
        items = list(value)
        at = int(rng.integers(len(items) + 1))
        numbers = isinstance(kind[0], str)
        new = [changed(0, kind[0], rng)] if numbers else items[:1]
        return pick(
            rng, [items[:at] + new + items[at + 1 :]] * 4 + [items[:at], items + new, items[::-1]]
        )
    if kind == "f":
        return pick(rng, FLOATS)
    if kind is bytes:
        words = np.frombuffer(bytes(value).ljust(len(value) // 4 * 4 + 4, b"\0"), np.int32).copy()
        words[rng.integers(max(len(value) // 4, 1))] = changed(0, "i", rng)
        return words.tobytes()[: len(value)]
    if isinstance(kind, str):
        number = pick(rng, pick(rng, [SMALL, SMALL, damage.AWKWARD, range(40)]))
        return number if kind in "iq" else number % RANGES.get(kind, 2**32)
    return "" if kind is str else None


def tables(value):
    if dataclasses.is_dataclass(value):
        yield value
        value = list(vars(value).values())
    for item in value if isinstance(value, list) else ():
        yield from tables(item)


def damage_fields(data, rng):
    """Leaves the file well formed, so that the damage reaches past the decoder."""
    model = flatbuffer.decode(schema.Model, data)
    if model.description == metadata.DESCRIPTION and model.metadata:
        return damage_record(model, rng)
    everything = list(tables(model))
    for _ in range(pick(rng, [1, 1, 1, 2, 3])):
        table = pick(rng, everything)
        fields, slots = vars(table), flatbuffer.fields_of(type(table))
        if isinstance(table, schema.OperatorCode):
            name = pick(rng, [name for name in reader.OPERATORS if name in BUILTIN])
            table.builtin, table.short_builtin = BUILTIN.index(name), 0
            continue
        if isinstance(table, schema.Operator) and table.options and rng.random() < 0.5:
            fields, slots = table.options, schema.OPTION_FIELDS[table.options_tag]
        used = [s for s in slots if fields is not vars(table) or fields[s.name] != s.default]
        slot = pick(rng, [s for s in used or slots if s.name != "options_tag"])
        fields[slot.name] = changed(fields[slot.name], slot.kind, rng)
    return bytes(flatbuffer.encode(model, schema.IDENTIFIER))


def places(value):
    for key in (
        value if isinstance(value, dict) else range(len(value)) if isinstance(value, list) else ()
    ):
        yield value, key
        yield from places(value[key])


def damage_record(model, rng):
    """As a faulty writer would: the checksum is right."""
    buffer = model.buffers[model.metadata[0].index]
    description = json.loads(zlib.decompress(buffer.data[8:]))
    everything = list(places(description))
    for _ in range(pick(rng, [1, 1, 2])):
        (parent, key), (other, its) = pick(rng, everything), pick(rng, everything)
        alike = [p[k] for p, k in everything if type(p[k]) is type(parent[key])]
        new = pick(
            rng, [other[its], pick(rng, alike), changed(0, "i", rng), pick(rng, FLOATS), None]
        )
        parent[key] = json.loads(json.dumps(new))
    buffer.data = bytes(buffer.data[:8]) + zlib.compress(json.dumps(description).encode())
    data = flatbuffer.encode(model, schema.IDENTIFIER)
    metadata.seal(data, data.find(buffer.data))
    return bytes(data)


def damaged(count, seed=0):
    return damage.copies(originals(), count, seed, (damage.damage_bytes, *[damage_fields] * 3))


def test_damaged_files():
    count = int(os.environ.get("DAMAGED_COPIES", 150))
    campaign = damage.Campaign(damaged(count))
    assert not campaign.faults
    assert min(campaign.ran, campaign.refused) > count // 10
