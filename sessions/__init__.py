"""A conversation service for local language models.

The HTTP routes, the command line and `sessions.client` are public. All other modules are internal.
"""
