"""Speed and memory benchmarks, compared with llama-server. docs/benchmarks.md has the method."""
