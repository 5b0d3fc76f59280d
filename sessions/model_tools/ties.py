"""Which tensors need not be stored, as whoever loads the file ties them to another."""

from pathlib import Path
from typing import Any

import torch

from sessions.backends.checkpoint.files import explain_errors, read_json
from sessions.model_tools.pickles import ADAPTER, Pickles, Tensors


class Ties:
    def __init__(self, pickles: Pickles) -> None:
        self._pickles, folder = pickles, pickles.entry.parent
        with explain_errors(folder):
            self._config = read_json(folder / "config.json", optional=True)
        is_adapter = pickles.entry.name == ADAPTER  # PEFT wants every name.
        self._known = {} if is_adapter else _of_architecture(folder) if self._config else None

    def among(self, tensors: Tensors) -> dict[str, str]:
        """For each tensor to leave out, the one that stands for it."""
        if self._known is None:
            return self._by_memory(tensors)
        ties = {}
        for name in tensors.keys() & self._known:
            for source in self._known[name]:
                other = tensors[source] if source in tensors else self._pickles.elsewhere(source)
                if other is not None and torch.equal(tensors[name], other):
                    ties[name] = source
        return ties

    def _by_memory(self, tensors: Tensors) -> dict[str, str]:
        """Of a model that brings its own code, only the output layer is known to be tied again."""
        first: dict[object, str] = {}
        ties = {}
        for name in sorted(tensors, key=lambda name: "lm_head" in name):
            tensor = tensors[name]
            place = tensor.data_ptr(), tensor.shape, tensor.stride(), tensor.dtype
            is_head = "lm_head" in name and self._config.get("tie_word_embeddings", True)
            if (
                first.setdefault(place, name) != name
                and tensor.numel()
                and (is_head or not self._config)
            ):
                ties[name] = first[place]
        return ties


def _of_architecture(folder: Path) -> dict[str, list[str]] | None:
    """What Transformers ties on loading, with each source under the names that it may have."""
    import transformers

    transformers.logging.set_verbosity_error()  # type: ignore[no-untyped-call]
    try:
        config = transformers.AutoConfig.from_pretrained(folder, trust_remote_code=False)
        causal: Any = transformers.AutoModelForCausalLM
        build = (
            getattr(transformers, config.architectures[0])
            if config.architectures
            else causal.from_config
        )
        with torch.device("meta"):
            model = build(config)
    except Exception:
        return None
    prefix = f"{model.base_model_prefix}."
    ties = model.all_tied_weights_keys.items()
    return {name: [source, source.removeprefix(prefix)] for name, source in ties}
