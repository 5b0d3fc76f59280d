"""The real model's tests for each back end, on Transformers and on ExLlamaV2's stand-in kernels."""

from inspect import signature

import pytest

from tests.web import conftest
from tests.web import test_real_model as shared

adapters, server, uuid = shared.adapters, shared.server, conftest.uuid
globals().update(
    (name, test)
    for name, test in vars(shared).items()
    if name.startswith("test_") and "server" in signature(test).parameters
)


@pytest.fixture(scope="module", params=["transformers", "exllamav2"])
def backend(request):
    return request.param
