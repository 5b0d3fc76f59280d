"""Generating valid tool calls, and reading those that lack their markup."""
