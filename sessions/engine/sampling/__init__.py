"""Choosing the next token from the logits."""
