"""Finds a model on the Hugging Face hub or in its local cache."""
