"""A folder that looks like a CUDA toolkit. Its nvcc only states its version."""


def fake_toolkit(folder, version, *, has_libraries=True):
    nvcc = folder / "bin/nvcc"
    nvcc.parent.mkdir(parents=True)
    nvcc.write_text(f"#!/bin/sh\necho 'Cuda compilation tools, release {version}, V{version}.88'\n")
    nvcc.chmod(0o755)
    if has_libraries:
        (folder / "include").mkdir()
        (folder / "include/cublas_v2.h").touch()
    return folder
