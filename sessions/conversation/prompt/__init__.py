"""Building a prompt from a conversation: templates and the context window."""
