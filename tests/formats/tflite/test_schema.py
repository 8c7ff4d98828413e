"""Our tables against the code that LiteRT generates from the format's schema."""

import flatbuffers
import pytest
from ai_edge_litert import schema_py_generated as fb

from cellgate.formats.tflite.file import flatbuffer, schema
from cellgate.formats.tflite.file.codes import BUILTIN

TABLES = {
    schema.Model: "Model",
    schema.Subgraph: "SubGraph",
    schema.Tensor: "Tensor",
    schema.Quantization: "QuantizationParameters",
    schema.Operator: "Operator",
    schema.OperatorCode: "OperatorCode",
    schema.Buffer: "Buffer",
    schema.Named: "Metadata",
    schema.Signature: "SignatureDef",
}
OPTIONS = {tag: name for name, tag in vars(fb.BuiltinOptions).items() if not name.startswith("_")}
LETTERS = {
    "Bool": "?",
    "Int8": "b",
    "Uint8": "B",
    "Int32": "i",
    "Uint32": "I",
    "Uint64": "Q",
    "Float32": "f",
}


class Recorder(flatbuffers.Builder):
    """Notes the slots that generated code fills."""

    def __init__(self):
        super().__init__()
        self.fields_of = {}
        for name, letter in {**LETTERS, "UOffsetTRelative": None}.items():
            setattr(self, f"Prepend{name}Slot", self._noting(letter))

    def _noting(self, letter):
        return lambda slot, value, default: self.fields_of.update({slot: (letter, default)})


def compare(slots, table):
    recorder = Recorder()
    for name, add in vars(fb).items():
        if (
            name.startswith(f"{table}Add")
            and "builder" in getattr(add, "__code__", add).co_varnames
        ):
            add(recorder, 0)
    assert recorder.fields_of
    for position, slot in enumerate(slots):
        letter, default = recorder.fields_of.get(
            position, (slot.kind, slot.default)
        )  # or deprecated
        if letter:
            assert (slot.kind, slot.default) == (letter, default), slot
        else:  # an offset that we do not follow is read as a number
            assert slot.kind == "I" or not isinstance(slot.kind, str), slot


@pytest.mark.parametrize("table", TABLES, ids=TABLES.get)
def test_tables(table):
    compare(flatbuffer.fields_of(table), TABLES[table])


@pytest.mark.parametrize("tag", schema.OPTION_FIELDS, ids=OPTIONS.get)
def test_options(tag):
    compare(schema.OPTION_FIELDS[tag], OPTIONS[tag])


def test_codes():
    assert [getattr(fb.BuiltinOperator, name) for name in BUILTIN] == list(range(len(BUILTIN)))
    for code, dtype in schema.TYPES.items():
        assert getattr(fb.TensorType, dtype.name.upper()) == code
