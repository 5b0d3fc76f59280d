"""The kernels, in the language of `..language`. Only the compiler's process imports them."""
