"""The llama.cpp runtime, in process, for GGUF files."""
