"""The ExLlamaV2 runtime, for EXL2, GPTQ and FP16 models on NVIDIA GPUs."""
