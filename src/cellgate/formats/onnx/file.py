"""Parses the bytes of an ONNX model, or says what kind of file they are instead."""

from __future__ import annotations

from google.protobuf.message import DecodeError  # type: ignore[import-untyped]

from ...errors import FileError
from ..external_data import ExternalData
from .protos import ModelProto, TensorProto

_LARGE = 1 << 16  # bytes
_ZIP = b"PK\x03\x04"
_TORCH = "a PyTorch file: load the module in PyTorch and use cellgate.from_torch, or export ONNX"
_KERAS = "load the model in Keras and use cellgate.from_keras, or convert it to .tflite"

# What a file starts with, what it holds somewhere, and what that makes it. The first match counts.
_OTHER_FILES = (
    (_ZIP, b"model.weights.h5", f"a .keras archive: {_KERAS}"),
    (_ZIP, b"data.pkl", _TORCH),
    (_ZIP, b"archive_format", _TORCH),
    (_ZIP, b".npy", "a NumPy .npz archive of arrays"),
    (_ZIP, b"", "a zip archive: unpack it, and name the model inside"),
    (b"\x1f\x8b", b"", "compressed with gzip: unpack it first"),
    (b"\x89HDF\r\n", b"", f"an HDF5 file: if Keras wrote it, {_KERAS}"),
    (b"\x80\x02\x8a\x0al\xfc\x9cF", b"", _TORCH),
    (b"\x80", b"", "a Python pickle, which cellgate does not open"),
    (b"\x93NUMPY", b"", "a NumPy array"),
    (b"version https://git-lfs", b"", "a Git LFS pointer: fetch the model with `git lfs pull`"),
    (b"/annex/", b"", "a git-annex pointer: fetch the model with `git annex get`"),
    (b"RIFF", b"WAVE", "a WAV sound file"),
    (b"{", b"}", "JSON text"),
    (b"", b"<html", "a web page: the download probably needs the link to the raw file"),
    (b"", b'"data_offsets"', "a safetensors file, which holds weights but no network"),
    (b"\x14\0\0\0ORTM", b"", "in ONNX Runtime's own format: use the .onnx that it was made from"),
    (b"", b"saver_filename", "a TensorFlow SavedModel: convert it to .tflite or ONNX"),
)


def parse(data: bytes) -> ModelProto:
    model = ModelProto()
    try:
        model.ParseFromString(data)
    except (DecodeError, UnicodeDecodeError):
        raise FileError(_diagnosis(data)) from None
    if not model.graph.output or not model.opset_import:
        raise FileError(_diagnosis(data))
    return model


def without_weights(model: ModelProto, external: ExternalData) -> ModelProto:
    """Move the large initializers into `external`, and return a copy of the rest.

    This lowers the peak memory. Protobuf copies a field whenever it is read, and frees nothing
    until the whole message is deleted.
    """
    for proto in model.graph.initializer:
        inline = proto.data_location != TensorProto.EXTERNAL
        if inline and len(data := proto.raw_data) >= _LARGE:
            proto.ClearField("raw_data")
            proto.data_location = TensorProto.EXTERNAL
            proto.external_data.add(key="location", value=external.keep(data))
    rest = ModelProto()
    rest.CopyFrom(model)
    return rest


def _diagnosis(data: bytes) -> str:
    if not data:
        return "the file is empty"
    for start, inside, meaning in _OTHER_FILES:
        if data.startswith(start) and inside in data:
            return f"the file is not a .tflite or ONNX model, but {meaning}"
    if data.startswith(b"\x08"):  # the tag of the format's version, which writers put first
        return "the file starts like an ONNX model, but is damaged or cut short"
    return "the file is not a .tflite or ONNX model"
