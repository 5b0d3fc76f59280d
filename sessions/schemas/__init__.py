"""Messages, tools and import files as they arrive from outside, and their validation."""
