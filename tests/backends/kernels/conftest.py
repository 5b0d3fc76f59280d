"""tests/slow/test_kernels.py runs the tests of single ops again, on the build in KERNEL_LIBRARY."""

import os
from pathlib import Path

import pytest


@pytest.fixture(scope="session")
def plugin(request):
    from sessions.backends.llama_cpp.kernels.catalogue import KERNELS
    from sessions.backends.llama_cpp.kernels.plugin import Plugin

    if library := os.environ.get("KERNEL_LIBRARY"):
        return Plugin(Path(library), KERNELS)
    return request.getfixturevalue("cpu_kernels").plugin


@pytest.fixture(scope="session")
def run(plugin):
    def run(op, threads, *, accepted=True):
        before = plugin.accepted_ops()
        plugin.enable(True)
        try:
            result = op.run(int(threads))
        finally:
            plugin.enable(False)
        assert plugin.accepted_ops() - before == accepted
        return result

    return run
