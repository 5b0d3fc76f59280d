"""Speed and memory over HTTP, beside llama-server. docs/benchmarks.md has the method."""
