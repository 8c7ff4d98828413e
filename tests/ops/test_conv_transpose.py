"""In a transposed convolution, an input that is not finite reaches its own window only."""

import numpy as np
import pytest

import cellgate
from tests.formats.tflite.saving import check
from tests.formats.torch.judge import nn, torch

LAYERS = {
    "3 by 2": lambda: nn.ConvTranspose1d(4, 6, 3, 2),
    "padded": lambda: nn.ConvTranspose1d(4, 6, 5, 3, padding=4, output_padding=2, groups=2),
    "dilated": lambda: nn.ConvTranspose1d(4, 6, 4, 2, dilation=3),
    "dilated by the stride": lambda: nn.ConvTranspose1d(4, 6, 3, 2, dilation=2),
    "gaps": lambda: nn.ConvTranspose1d(4, 6, 2, 5, bias=False),
    "image": lambda: nn.ConvTranspose2d(4, 6, 3, 2, padding=1, output_padding=1),
    "uneven image": lambda: nn.ConvTranspose2d(4, 6, (2, 5), (3, 2), padding=(0, 2), groups=2),
}


@pytest.mark.filterwarnings("ignore:TF32")
@pytest.mark.parametrize("name", LAYERS)
def test_inputs_that_are_not_finite(name):
    torch.manual_seed(0)
    module = LAYERS[name]()
    x = torch.randn(2, 4, *[9] * len(module.stride))
    model = cellgate.from_torch(module, (x,))
    x[0, 0, 2], x[1, 3, 4], x[1, 0, -1] = np.inf, np.nan, -np.inf
    with torch.backends.mkldnn.flags(enabled=False), torch.no_grad(), np.errstate(invalid="ignore"):
        for backend in ("cpu", "reference"):
            (found,) = cellgate.Session(model, backend=backend).run(x)
            np.testing.assert_allclose(found, module(x), atol=1e-5)


@pytest.mark.parametrize(("name", "target"), [("image", "micro"), ("uneven image", "litert")])
def test_saving(name, target):
    x = torch.randn(1, 4, 5, 5)
    model = cellgate.from_torch(LAYERS[name](), (x,))
    check(model, [x.numpy()], target)
