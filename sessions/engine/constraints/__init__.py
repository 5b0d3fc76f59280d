"""Constrained decoding with llguidance: JSON schemas, regular expressions and grammars."""
