"""OpenAI's API: text completions, chat completions and responses."""
