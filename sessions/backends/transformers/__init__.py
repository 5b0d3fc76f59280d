"""The Transformers runtime, for causal models that the other back ends do not support."""
