"""The `merge-lora` command: merges a PEFT adapter into its base model's weights."""

import logging
import os
import shutil
import warnings
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open

from sessions.backends.torch_support import one_line
from sessions.backends.transformers import loading
from sessions.config.settings import DEFAULT_ADAPTER, ModelSettings
from sessions.errors import StartError
from sessions.model_files.checkpoint import lora
from sessions.model_files.checkpoint.files import explain_errors, quantisation, read_json
from sessions.model_files.hub.files import TOKENIZER_FILES
from sessions.model_files.source import find_model, model_alias
from sessions.model_tools.progress import bars

log = logging.getLogger(__name__)

_PARTIAL = ".partial"


def merge(base: ModelSettings, adapter: Path, output: Path, *, force: bool) -> None:
    if output.exists() and (output.is_file() or any(f.name != _PARTIAL for f in output.iterdir())):
        raise StartError(f"{output} is not an empty folder. Choose another with -o.")
    if not os.access(next(p for p in (output, *output.absolute().parents) if p.exists()), os.W_OK):
        raise StartError(f"{output} cannot be written. Choose another with -o.")
    with explain_errors(adapter):
        named = str(lora.peft_config(adapter).get("base_model_name_or_path") or "")
    folder = find_model(base.model)
    with explain_errors(folder):
        if folder.is_file() or quantisation(folder, read_json(folder / "config.json")):
            raise StartError(f"{base.model} is GGUF or quantised. Give -m the plain checkpoint.")
    if named and not force and _is_different_base(named, base.model, folder):
        raise StartError(
            f"The adapter was trained on {named!r}, not on {base.model!r}. "
            "Give -m that model, or add --force."
        )
    with bars() as progress:
        task = progress.add_task("Loading", total=3)
        model = loading.load_model(folder, base, "cpu", "none", dtype="auto")
        _resize_embeddings(model, adapter)
        tuned = loading.Adapters(model, {DEFAULT_ADAPTER: adapter})
        progress.update(task, advance=1, description="Merging")
        tuned.choose(DEFAULT_ADAPTER)
        merged = _merged(tuned.peft, model)
        progress.update(task, advance=1, description="Writing")
        _write(merged, output, folder, adapter)
        progress.update(task, advance=1)


def _is_different_base(named: str, given: str, folder: Path) -> bool:
    """Whether the adapter's base, `named`, differs from the model `given`.

    Compares a weight matrix if both models are local, and otherwise their names.
    """
    if Path(named).is_dir() and (sample := _sample_matrix(folder)):
        name, ours = sample
        if counterpart := _sample_matrix(Path(named), name):
            _, theirs = counterpart
            return ours.shape != theirs.shape or not torch.allclose(ours, theirs, 0.01, 1e-4)
    if model_alias(named).lower() == model_alias(given).lower():
        return False
    # A local folder can have any name, so a different name proves nothing.
    if Path(given).expanduser().exists() or named.startswith(("/", ".")):
        log.warning("The adapter names the base %r. Only its shapes can be checked.", named)
        return False
    return True


def _sample_matrix(folder: Path, wanted: str | None = None) -> tuple[str, torch.Tensor] | None:
    """A weight matrix from inside a layer, since any fine-tune changes those, and its name."""
    for path in sorted(folder.glob("model*.safetensors")):
        try:
            with safe_open(path, "pt") as file:
                for name in sorted(file.keys(), reverse=True):
                    is_matrix = len(file.get_slice(name).get_shape()) == 2
                    has_layer_number = any(map(str.isdigit, name))
                    if is_matrix and has_layer_number and wanted in (None, name):
                        return name, file.get_tensor(name).float()
        except SafetensorError:
            continue  # Loading the model will report the damaged file.
    return None


def _resize_embeddings(model: Any, adapter: Path) -> None:
    """Match the embedding table of an adapter that was trained with extra tokens."""
    embeddings = model.get_input_embeddings()
    name = next(name for name, module in model.named_modules() if module is embeddings)
    try:
        with safe_open(adapter / "adapter_model.safetensors", "pt") as file:
            keys = {f"base_model.model.{name}{part}.weight" for part in ("", ".base_layer")}
            shapes = [file.get_slice(key).get_shape() for key in keys & set(file.keys())]
    except (OSError, SafetensorError):
        return
    if shapes and shapes[0][0] != embeddings.num_embeddings:
        model.resize_token_embeddings(shapes[0][0], mean_resizing=False)


def _merged(tuned: Any, model: Any) -> Any:
    is_tied = getattr(model.config.get_text_config(), "tie_word_embeddings", False)
    head = model.get_output_embeddings()
    # Untie the output layer, or merging into it would also change the embeddings.
    if is_tied and head is not None:
        for layer in (m for m in head.modules() if isinstance(m, torch.nn.Linear)):
            layer.weight = torch.nn.Parameter(layer.weight.clone(), requires_grad=False)
    try:
        with warnings.catch_warnings(action="ignore"):
            merged = tuned.merge_and_unload(safe_merge=True)
    except (AttributeError, NotImplementedError, ValueError) as error:
        raise StartError(f"PEFT cannot merge this adapter: {one_line(error)}.") from None
    if is_tied and head is not None:
        head, embeddings = merged.get_output_embeddings(), merged.get_input_embeddings()
        if still_tied := torch.equal(head.weight, embeddings.weight):
            head.weight = embeddings.weight
        for config in (merged.config, merged.config.get_text_config()):
            config.tie_word_embeddings = still_tied
    return merged


def _write(model: Any, output: Path, *sources: Path) -> None:
    """Save the model with the tokenizer files of `sources`. Later sources override earlier ones."""
    partial = output / _PARTIAL
    shutil.rmtree(partial, ignore_errors=True)
    partial.mkdir(parents=True)
    try:
        model.save_pretrained(partial, max_shard_size="5GB")
        for source in sources:
            _copy_tokenizer(source, partial)
        # Move config.json last, so that an interrupted run does not leave a loadable model.
        for file in sorted(partial.iterdir(), key=lambda file: file.name == "config.json"):
            if file.is_file():
                shutil.copymode(partial / "config.json", file)
            file.replace(output / file.name)
    except (SafetensorError, ValueError) as error:
        raise StartError(f"Cannot write {output}: {one_line(error)}.") from None
    finally:
        shutil.rmtree(partial)


def _copy_tokenizer(source: Path, target: Path) -> None:
    """Copy the files unchanged, since loading and saving a tokenizer would alter some."""
    with explain_errors(source):
        config = read_json(source / "tokenizer_config.json", optional=True)
    if config.get("chat_template"):  # A template file from an earlier source would take precedence.
        for file in target.glob("chat_template.*"):
            file.unlink()
    for pattern in (*TOKENIZER_FILES, "*token*.py", "additional_chat_templates/*.jinja"):
        for file in source.glob(pattern):
            copy = target / file.relative_to(source)
            copy.parent.mkdir(exist_ok=True)
            shutil.copyfile(file, copy)
