"""`functional` against PyTorch, on the samples of PyTorch's own OpInfo."""

import pytest
import torch
import torch.nn.functional as F
from support import assert_sum_near

from torch_ext import functional

NAMES = [
    *("conv3d", "conv_transpose1d", "conv_transpose2d", "conv_transpose3d", "linear", "layer_norm", "rms_norm"),
    *("group_norm", "interpolate", "scaled_dot_product_attention", "softmax"),
]


def is_offered(sample):
    options = sample.kwargs
    is_float32 = options.get("dtype") in (None, torch.float32)
    is_plain = not options.get("dropout_p") and not options.get("antialias")
    return is_float32 and is_plain and options.get("mode") not in ("area", "bicubic", "lanczos")


@pytest.mark.slow
@pytest.mark.parametrize("name", NAMES)
def test_samples(name):
    from torch.testing._internal.common_methods_invocations import op_db

    infos = [info for info in op_db if info.name in (name, f"nn.functional.{name}")]
    samples = [sample for info in infos for sample in info.sample_inputs("cpu", torch.float32) if is_offered(sample)]
    assert samples
    for sample in samples:
        actual, expected = (
            getattr(each, name)(sample.input, *sample.args, **sample.kwargs) for each in (functional, F)
        )
        assert_sum_near(actual, expected)
