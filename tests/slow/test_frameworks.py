"""Real frameworks work with only the base URL changed.

Each is installed in an environment of its own, where it runs a script from `frameworks/` that
makes the assertions, also on the recipe in docs/connecting.md. The reciting model supplies exact
thoughts and tool calls.
"""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support.docs import examples
from tests.support.embeddings import write_tiny_gguf
from tests.support.openai_client import RECITING, THOUGHT, TWO_CALLS
from tests.support.server import Server

SCRIPTS = Path(__file__).with_name("frameworks")
KEY = "frameworks-0123456789"
OPENAI = "openai==3.76.1"
NO_TELEMETRY = {
    "OPENAI_AGENTS_DISABLE_TRACING": "1",
    "LITELLM_LOCAL_MODEL_COST_MAP": "True",  # Or it downloads its price list on import.
    "LANGSMITH_TRACING": "false",
    "DO_NOT_TRACK": "1",
}


@pytest.fixture(scope="module")
def server(tmp_path_factory, tiktoken_cache):
    folder = tmp_path_factory.mktemp("server")
    write_tiny_gguf(embedder := folder / "bert.gguf")
    flags = ["-c", 8192, "--api-key", KEY, "--embedding-model", embedder, "--no-cpu-kernels"]
    with Server(folder, *flags, command=RECITING, TIKTOKEN_CACHE_DIR=tiktoken_cache) as server:
        yield server
        assert "A request failed" not in server.log


@pytest.fixture(scope="module")
def litellm_folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("litellm")
    python_with(folder, "litellm==1.115.1")
    return folder


def run(*command, cwd, env=None):
    options = {"cwd": cwd, "env": env, "stdin": subprocess.DEVNULL, "text": True}
    done = subprocess.run(list(map(str, command)), capture_output=True, **options)
    assert done.returncode == 0, (done.stdout + done.stderr)[-4000:]
    return done.stdout


def run_client(server, *command, cwd, **variables):
    """It inherits no variable, so it has no real API key and no proxy."""
    own = {
        "PATH": os.environ["PATH"],
        "HOME": str(cwd),
        "PYTHONDONTWRITEBYTECODE": "1",
        "OPENAI_BASE_URL": f"http://127.0.0.1:{server.port}/v1",
        "OPENAI_API_KEY": KEY,
        "TWO_CALLS": TWO_CALLS,
        "THOUGHT": THOUGHT,
    }
    run(*command, cwd=cwd, env=own | NO_TELEMETRY | variables)


def write_recipe(file, heading):
    [code] = examples("docs/connecting.md", "python" if file.suffix == ".py" else "js", heading)
    file.write_text(code)


def python_with(folder, *packages):
    run(sys.executable, "-m", "venv", "venv", cwd=folder)
    python = folder / "venv/bin/python"
    run(python, "-I", "-m", "pip", "install", "--no-compile", OPENAI, *packages, cwd=folder)
    return python


def require_node(major):
    has_programs = shutil.which("node") and shutil.which("npm")
    if not has_programs or int(run("node", "--version", cwd=None)[1:].split(".")[0]) < major:
        pytest.skip(
            f"Needs Node.js {major} or later, and npm. Get them from nodejs.org, or with "
            "`micromamba create -n node -c conda-forge nodejs`, and put them on PATH."
        )


def test_the_openai_agents_sdk(server, tmp_path):
    python = python_with(tmp_path, "openai-agents==0.30.0")
    write_recipe(tmp_path / "recipe.py", "OpenAI Agents SDK")
    run_client(server, python, SCRIPTS / "with_agents.py", cwd=tmp_path)


def test_litellm(server, litellm_folder, tmp_path):
    python = litellm_folder / "venv/bin/python"
    write_recipe(tmp_path / "recipe.py", "LiteLLM")
    run_client(server, python, SCRIPTS / "with_litellm.py", cwd=tmp_path)


def test_langchain(server, tiktoken_cache, tmp_path):
    python = python_with(tmp_path, "langchain-openai==1.8.11", "langchain-core==1.9.7", "numpy")
    write_recipe(tmp_path / "recipe.py", "LangChain")
    script = SCRIPTS / "with_langchain.py"
    run_client(server, python, script, cwd=tmp_path, TIKTOKEN_CACHE_DIR=str(tiktoken_cache))


@pytest.mark.parametrize(
    "sdk, provider, node", [("6.0.347", "3.0.141", 18), ("7.1.5", "4.0.133", 22)]
)
def test_vercels_ai_sdk(server, tmp_path, sdk, provider, node):
    require_node(node)
    (tmp_path / "package.json").write_text("{}")
    packages = [f"ai@{sdk}", f"@ai-sdk/openai@{provider}", "zod@4.6.7"]
    options = ["--no-audit", "--no-fund", "--no-update-notifier", "--ignore-scripts"]
    run("npm", "install", *options, *packages, cwd=tmp_path)
    write_recipe(tmp_path / "recipe.mjs", "Vercel AI SDK")
    # Node looks for packages beside the script.
    run_client(server, "node", shutil.copy(SCRIPTS / "with_vercel.mjs", tmp_path), cwd=tmp_path)
