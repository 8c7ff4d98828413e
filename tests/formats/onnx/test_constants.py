import numpy as np
import pytest
from onnx import TensorProto, helper, numpy_helper

from cellgate.formats.external_data import ExternalData
from cellgate.formats.onnx import protos, tensors
from cellgate.ops.builders.precision import PrecisionBuilder


def test_the_messages_are_those_of_the_onnx_package():
    assert protos.TensorProto is TensorProto


@pytest.mark.parametrize("raw", [False, True])
@pytest.mark.parametrize("code", tensors.DTYPES, ids=TensorProto.DataType.Name)
def test_every_type_is_read_as_onnx_reads_it(code, raw):
    dtype = helper.tensor_dtype_to_np_dtype(code)
    if dtype.kind in "iu":
        values = np.array([[np.iinfo(dtype).min, np.iinfo(dtype).max, 3]], dtype)
    else:
        values = np.array([[-1.5, 0, 3]]).astype(dtype)
    proto = helper.make_tensor("t", code, (1, 3), values.tobytes() if raw else values, raw=raw)
    found = tensors.constant(PrecisionBuilder(), proto, ExternalData())
    assert found.dtype == tensors.DTYPES[code]
    assert found.array.tolist() == numpy_helper.to_array(proto).astype(found.dtype).tolist()
