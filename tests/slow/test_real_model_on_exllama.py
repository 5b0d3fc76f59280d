"""The real model's tests that run on each back end, on ExLlamaV2 with its stand-in kernels."""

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


@pytest.fixture(scope="module")
def backend():
    return "exllamav2"
