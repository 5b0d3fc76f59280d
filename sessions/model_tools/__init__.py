"""Commands for the people who prepare and check a model."""
