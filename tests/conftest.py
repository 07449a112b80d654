import os

import pytest
import torch
from support import TARGETS

import torch_ext
from torch_ext._library import native

os.environ["TORCH_EXT_CACHE_DIR"] = ""  # a test that wants the cache names a folder
torch.manual_seed(0)  # for the tensors that test modules make at import


@pytest.fixture(autouse=True)
def clean_settings():
    threads = torch.get_num_threads()
    torch.manual_seed(0)
    yield
    native.force_target("")
    native.force_algorithm("")
    native.force_chaining("")
    torch_ext.set_strict(False)
    torch.set_num_threads(threads)


@pytest.fixture(params=TARGETS)
def target(request):
    native.force_target(request.param)
    return request.param


@pytest.fixture
def no_grad():
    with torch.no_grad():
        yield


@pytest.fixture
def fresh_dynamo():
    torch.compiler.reset()
