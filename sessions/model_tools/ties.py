"""Finds tied weights, which need not be stored because the loader restores them from another."""

from pathlib import Path
from typing import Any

import torch

from sessions.model_files.checkpoint.files import explain_errors, read_json
from sessions.model_tools.pickles import ADAPTER_FILE, PickledWeights, Tensors


class TiedWeights:
    """Finds the tied weights of one checkpoint."""

    def __init__(self, pickles: PickledWeights) -> None:
        self._pickles = pickles
        folder = pickles.entry.parent
        with explain_errors(folder):
            self._config = read_json(folder / "config.json", optional=True)
        self._known: dict[str, list[str]] | None = None
        """The ties that the architecture declares, or None if it is unknown."""
        if pickles.entry.name == ADAPTER_FILE:
            self._known = {}  # PEFT needs every tensor stored.
        elif self._config:
            self._known = _architecture_ties(folder)

    def find(self, tensors: Tensors) -> dict[str, str]:
        """Map each tensor that can be left out to the tensor that it is tied to."""
        if self._known is None:
            return self._find_by_shared_memory(tensors)
        ties = {}
        for name in tensors.keys() & self._known:
            for source in self._known[name]:
                other = tensors[source] if source in tensors else self._pickles.find_tensor(source)
                if other is not None and torch.equal(tensors[name], other):
                    ties[name] = source
        return ties

    def _find_by_shared_memory(self, tensors: Tensors) -> dict[str, str]:
        """Detect ties by shared storage, for an unknown architecture.

        If there is a config.json, only the output layer is sure to be tied again on loading.
        """
        first: dict[object, str] = {}
        ties = {}
        for name in sorted(tensors, key=lambda name: "lm_head" in name):
            tensor = tensors[name]
            memory = tensor.data_ptr(), tensor.shape, tensor.stride(), tensor.dtype
            is_head = "lm_head" in name and self._config.get("tie_word_embeddings", True)
            source = first.setdefault(memory, name)
            if source != name and tensor.numel() and (is_head or not self._config):
                ties[name] = source
        return ties


def _architecture_ties(folder: Path) -> dict[str, list[str]] | None:
    """The weights that Transformers ties on loading, each with its source's possible names."""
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
