"""Where a model's files state the sampling parameters that its makers recommend."""

from collections.abc import Mapping

GGUF_KEYS = {
    "temperature": "general.sampling.temp",
    "top_k": "general.sampling.top_k",
    "top_p": "general.sampling.top_p",
    "min_p": "general.sampling.min_p",
    "repetition_penalty": "general.sampling.penalty_repeat",
    "xtc_probability": "general.sampling.xtc_probability",
    "xtc_threshold": "general.sampling.xtc_threshold",
    "mirostat": "general.sampling.mirostat",
    "mirostat_tau": "general.sampling.mirostat_tau",
    "mirostat_eta": "general.sampling.mirostat_eta",
}
"""By our names, which are also those in generation_config.json."""

_LARGEST = 1e9


def numbers_among(stated: Mapping[str, object]) -> dict[str, float]:
    """The recommendations in a generation_config.json, or in the values of `GGUF_KEYS`."""
    numbers = {}
    for name in GGUF_KEYS:
        try:
            number = float(str(stated.get(name)))
        except ValueError:
            continue
        if abs(number) < _LARGEST:  # Any other would not fit a GGUF file's float32.
            numbers[name] = number
    return numbers
