"""Speculative decoding: guessing tokens, which one forward pass then verifies together."""
