"""Runs one step of the install, from the repository's root."""

import argparse
import sys
from pathlib import Path
from subprocess import CalledProcessError

from installer import cuda, llama_cpp_build, prerequisites
from installer.environment import REQUIREMENTS, Environment
from sessions.backends import hardware


def service(venv: Environment) -> None:
    """The service with llama.cpp, and without torch."""
    _prepare(venv)
    if not llama_cpp_build.is_installed(venv):
        llama_cpp_build.build(venv, has_card=hardware.has_nvidia_gpu(), use_cache=True)
    venv.install("--editable", ".")


def torch_runtimes(venv: Environment) -> None:
    if hardware.has_nvidia_gpu() and (headers := prerequisites.missing_headers()):
        sys.exit(f"Install this first, then run make again:\n  {headers}")
    venv.install("--requirement", REQUIREMENTS)
    # A CUDA build of torch brings NVIDIA's libraries. ExLlamaV2 needs their compiler too.
    if version := venv.version_of("cuda-toolkit"):
        venv.install(f"cuda-toolkit[{cuda.COMPILER_EXTRAS}]=={version}")


def llama_cpp(venv: Environment) -> None:
    """Build llama.cpp again, as after a card or its driver has changed."""
    _prepare(venv)
    llama_cpp_build.build(venv, has_card=hardware.has_nvidia_gpu(), use_cache=False)


def _prepare(venv: Environment) -> None:
    if lines := prerequisites.missing(needs_venv=not venv.exists):
        sys.exit("\n  ".join(["Install these first, then run make again:", *lines]))
    if not venv.exists:
        venv.create()


def main() -> None:
    steps = {step.__name__.replace("_", "-"): step for step in (service, torch_runtimes, llama_cpp)}
    parser = argparse.ArgumentParser(prog="python -m installer", description=__doc__)
    parser.add_argument("step", choices=steps)
    try:
        steps[parser.parse_args().step](Environment(Path(".venv")))
    except CalledProcessError:
        sys.exit("The install failed with the error above. Run make again to go on from there.")
    except KeyboardInterrupt:
        sys.exit(130)


if __name__ == "__main__":
    main()
