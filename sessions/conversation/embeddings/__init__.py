"""Serving embedding models: checking the inputs, and computing them in small batches."""
