"""The Transformers runtime, for every other causal model."""
