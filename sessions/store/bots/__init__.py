"""Bots and their documents."""
