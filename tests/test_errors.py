import pytest
import torch
from bad_calls import BAD_CALLS


@pytest.mark.parametrize(("message", "call"), BAD_CALLS, ids=[message for message, _ in BAD_CALLS])
def test_bad_argument_is_named(message, call):
    with pytest.raises(RuntimeError, match=message):
        call()


def test_a_damaged_order_of_dimensions_is_named():
    with pytest.raises(IndexError, match="check_layout: order must list dimensions"):
        torch.ops.torch_ext.check_layout(torch.zeros(2, 3), [0, 7], "x")
