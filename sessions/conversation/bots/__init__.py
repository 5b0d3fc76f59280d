"""Bots: what their rooms share, and answering as one outside any room."""
