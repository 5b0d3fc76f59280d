"""Embedding models: GGUF files on llama.cpp, and sentence-transformers checkpoints."""
