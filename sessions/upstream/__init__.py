"""Generation by another server, vLLM or llama-server, with token ids going both ways."""
