"""Memory beyond the context window: recall and the rolling summary."""
