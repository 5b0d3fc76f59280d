"""A conversation service for local language models.

The HTTP routes and the command line are public. The modules of this package are internal.
"""
