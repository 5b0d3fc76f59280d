"""Stored conversations, and how one becomes a prompt."""
