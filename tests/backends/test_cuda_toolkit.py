"""Which toolkit compiles ExLlamaV2's extension. `make check-cuda-build` runs a real compile."""

import pytest

from sessions.backends import cuda_toolkit
from tests.support.cuda import fake_toolkit


@pytest.mark.parametrize(
    "version, has_libraries, is_used",
    [("13.0", True, True), ("13.2", True, True), ("12.8", True, False), ("13.0", False, False)],
)
def test_pips_toolkit_is_used_unless_the_systems_matches_torch(
    tmp_path, monkeypatch, version, has_libraries, is_used
):
    system = fake_toolkit(tmp_path / "system", version, has_libraries=has_libraries)
    from_pip = fake_toolkit(tmp_path / "site-packages/nvidia/cu13", "13.0")
    monkeypatch.syspath_prepend(tmp_path / "site-packages")
    monkeypatch.setenv("CUDA_HOME", str(system))
    monkeypatch.setattr(cuda_toolkit, "_USUAL_FOLDER", tmp_path / "none")
    assert cuda_toolkit.matching("13.0") == (system if is_used else from_pip)
    assert cuda_toolkit.matching("11.8") is None


def test_a_link_to_nvcc_leads_to_its_toolkit(tmp_path, monkeypatch):
    toolkit = fake_toolkit(tmp_path / "cuda", "13.0")
    (tmp_path / "nvcc").symlink_to(toolkit / "bin/nvcc")
    monkeypatch.setenv("PATH", str(tmp_path))
    for variable in ("CUDA_HOME", "CUDA_PATH"):
        monkeypatch.delenv(variable, raising=False)
    assert cuda_toolkit.from_environment() == toolkit
