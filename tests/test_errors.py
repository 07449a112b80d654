import pytest
from bad_calls import BAD_CALLS


@pytest.mark.parametrize(("message", "call"), BAD_CALLS, ids=[message for message, _ in BAD_CALLS])
def test_bad_argument_is_named(message, call):
    with pytest.raises(RuntimeError, match=message):
        call()
