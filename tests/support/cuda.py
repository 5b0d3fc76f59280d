"""A folder that looks like a CUDA toolkit, and a library that looks like the driver."""

import subprocess


def fake_toolkit(folder, version, *, has_libraries=True):
    nvcc = folder / "bin/nvcc"
    nvcc.parent.mkdir(parents=True)
    nvcc.write_text(f"#!/bin/sh\necho 'Cuda compilation tools, release {version}, V{version}.88'\n")
    nvcc.chmod(0o755)
    if has_libraries:
        (folder / "include").mkdir()
        (folder / "include/cublas_v2.h").touch()
    return folder


_DRIVER = """
int cuInit(int flags) {{ return {status}; }}
int cuDriverGetVersion(int *version) {{ *version = {version}; return 0; }}
int cuDeviceGetCount(int *count) {{ *count = 1; return 0; }}
int cuDeviceGet(int *card, int index) {{ *card = index; return 0; }}
int cuDeviceGetAttribute(int *value, int name, int card) {{
    *value = name == 75 ? {architecture} / 10 : {architecture} % 10;
    return 0;
}}
"""
_ALSO_LINKED = (
    "cuGetErrorString cuMemAddressFree cuMemAddressReserve cuMemCreate cuMemMap cuMemRelease "
    "cuMemGetAllocationGranularity cuMemSetAccess cuMemUnmap"
)


def fake_driver(folder, version=13000, architecture=86, status=0):
    """Builds a libcuda.so.1 that describes one card, and returns `folder` for LD_LIBRARY_PATH."""
    source = _DRIVER.format(version=version, architecture=architecture, status=status)
    source += "".join(f"int {name}() {{ return 1; }}\n" for name in _ALSO_LINKED.split())
    flags = ["-shared", "-fPIC", "-Wl,-soname,libcuda.so.1", "-o", folder / "libcuda.so.1"]
    subprocess.run(["cc", *flags, "-x", "c", "-"], input=source, text=True, check=True)
    return folder
