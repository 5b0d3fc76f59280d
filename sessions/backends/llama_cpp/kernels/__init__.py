"""Faster CPU kernels for llama.cpp, and the code that builds, checks and loads them.

docs/cpu-kernels.md describes them. `loading.choose` is the entry point.
"""
