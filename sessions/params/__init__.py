"""The parameters that requests and settings share, each declared once, and their validation."""
