"""The engine that forwards token ids to an upstream server, vLLM or llama-server."""
