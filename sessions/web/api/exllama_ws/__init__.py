"""The websocket protocol of ExLlamaV2's server."""
