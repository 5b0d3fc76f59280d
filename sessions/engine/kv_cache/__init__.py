"""KV cache reuse: the back end's slots, the RAM and disk tiers, and prefetch."""
