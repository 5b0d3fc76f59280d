"""The settings, the loading of their values, and API keys."""
