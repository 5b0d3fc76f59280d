"""Commands that prepare and evaluate a model: to-safetensors, merge-lora and humaneval."""
