"""The local inference engine: continuous batching, KV cache reuse, sampling and stop conditions."""
