"""Reads the files of a Hugging Face checkpoint for every back end, without importing torch."""
