"""llama.cpp compiles for CUDA with only a driver, a made-up one: `make check-llama-cuda-build`."""

import os
import subprocess
import sys
from pathlib import Path

from tests.support.cuda import fake_driver
from tests.support.server import ROOT

BUILD = """
import sys
from pathlib import Path
from installer import llama_cpp_build
from installer.environment import Environment
from sessions.backends import cuda_toolkit

cuda_toolkit.system_toolkits = lambda: iter(())
venv = Environment(Path(sys.argv[1]))
venv.create()
llama_cpp_build.build(venv, has_card=True, use_cache=False)
"""


def test_it_builds_with_pips_toolkit_and_loads_its_libraries(tmp_path):
    folders = (each for each in os.get_exec_path() if not Path(each, "nvcc").exists())
    environment = {name: value for name, value in os.environ.items() if "CUDA" not in name}
    environment |= {"PATH": ":".join(folders), "LD_LIBRARY_PATH": str(fake_driver(tmp_path))}
    venv = tmp_path / "venv"
    subprocess.run([sys.executable, "-u", "-c", BUILD, venv], cwd=ROOT, env=environment, check=True)
    [library] = venv.glob("lib/python*/site-packages/llama_cpp/lib/libggml-cuda.so")
    linked = subprocess.check_output(["ldd", library], env=environment, text=True)
    for name in ("libcudart", "libcublas"):
        assert f"{name}.so.13 => {venv}/" in linked
    assert "not found" not in linked and not list(venv.glob("lib/python*/site-packages/torch"))
