"""Faster CPU kernels for llama.cpp, and the code that builds, checks and loads them.

A kernel is a Python function that runs once, at build time, and whose operators emit instructions.
Python's `for` unrolls, while `loop` and `when` are the compiled code's control flow. The product
reads the weights in the file's own layout, so they are held once and can still be copied to a GPU.

- `loading.choose` is the entry point. `build`, `compiler` and `self_check` work for it.
- `language/` has scalars, vectors, pointers and control flow. Nothing else imports llvmlite.
- `source/` has the kernels, `catalogue` lists them, and `instruction_sets` lists the targets.
- `plugin.cpp` stands in for an "extra buffer type", to which ggml offers each op first.
- `ggml_internal.h` and `ggml` mirror ggml's internal interface. Compare both with its source before
  changing the pinned release in `build`.

To add a weight type, describe it in `source/weight_types` and name it in `catalogue`. The tests
then compare it with a float64 reference, and the slow ones do so under AddressSanitizer.
"""
