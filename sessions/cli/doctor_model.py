"""The part of `sessions doctor` about the model: its back end, memory and chat template."""

import tempfile
from collections.abc import Generator, Iterable, Iterator
from importlib.util import find_spec
from pathlib import Path

from sessions.backends.convert.checkpoint import write_outline
from sessions.backends.exllama.config import supported_config
from sessions.backends.footprint import Footprint
from sessions.backends.loader import checkpoint_tokenizer, find_adapters, load_tokenizer
from sessions.backends.selection import EXLLAMA, LLAMA, choices
from sessions.config.settings import UpstreamSettings
from sessions.engine.kv_cache.tiers import ram_bytes
from sessions.errors import StartError
from sessions.model_files import gguf_names
from sessions.model_files.checkpoint import lora
from sessions.model_files.checkpoint.files import UnsupportedModel, explain_errors, weight_files
from sessions.model_files.headers import check_not_truncated
from sessions.model_files.hub import preview
from sessions.model_files.hub.name import HubName
from sessions.model_files.source import find_model, on_hub
from sessions.prompt.jinja_template import JinjaTemplate
from sessions.prompt.think_switch import find_think_switch
from sessions.prompt.think_syntax import find_think_syntax
from sessions.tokenizer import Tokenizer


def model_report(settings: UpstreamSettings) -> Iterator[str]:
    """Yield the lines about the model. A truncated or unreadable file raises `StartError`."""
    if settings.upstream:
        tokenizer = load_tokenizer(settings)
        yield f"Only its tokenizer, of {len(tokenizer)} tokens, and its template."
        yield f"Back end: the upstream at {settings.upstream}, which is checked at the start."
        yield from template_report(tokenizer)
        return
    adapters = find_adapters(settings.lora).values()
    path = find_model(settings.model, weights=False)
    for source in (path, *adapters):
        check_not_truncated(source)
    with tempfile.TemporaryDirectory() as scratch:
        if path.is_dir():
            yield from _checkpoint_report(path, adapters, settings, Path(scratch))
        else:
            yield from _gguf_report(path, settings, Path(scratch))


def exllama_problem() -> str | None:
    if not (find_spec("torch") and find_spec("exllamav2")):
        return "it is not installed; install chat-sessions with the extra [exllamav2]"
    from sessions.backends.exllama.library import problem

    return problem()


def template_report(tokenizer: Tokenizer) -> Iterator[str]:
    if not tokenizer.chat_template:
        yield "Chat template: none, so the default affixes are used."
        return
    try:
        template = JinjaTemplate(tokenizer.chat_template, tokenizer)
    except ValueError as error:
        yield f"Chat template: it fails ({error}), so the default affixes are used."
        return
    syntax = find_think_syntax(tokenizer)
    yield f"Thought: {syntax.opening.strip()} ... {syntax.closing}" if syntax else "Thought: none"
    switch = find_think_switch(template)
    switches = []
    if switch.variables:
        default = {True: " (on by default)", False: " (off by default)", None: ""}[switch.default]
        switches.append(" or ".join(switch.variables) + default)
    if switch.takes_effort:
        switches.append("reasoning_effort")
    yield f"Thinking switch: {', and '.join(switches) or 'none'}"
    yield f"Tool syntax: {template.tool_syntax_name}"


def _gguf_report(path: Path, settings: UpstreamSettings, scratch: Path) -> Iterator[str]:
    from sessions.backends.llama_cpp.dry_run import dry_run

    [(backend, reason)] = choices(path, settings)
    yield f"Back end: {backend}, as {reason}."
    hub_name = on_hub(settings.model)
    parts = [path.with_name(part) for part in gguf_names.split_parts(path.name)]
    if hub_name and not all(part.exists() for part in parts):
        yield f"File: {path.name}, which is not downloaded yet"
        path = preview.gguf_outline(hub_name, path, scratch)
    else:
        yield f"File: {path}"
    tokenizer, footprint = dry_run(path, settings)
    yield from _memory_report(footprint, settings)
    yield from template_report(tokenizer)


def _checkpoint_report(
    folder: Path, adapters: Iterable[Path], settings: UpstreamSettings, scratch: Path
) -> Iterator[str]:
    outline = scratch / "outline.gguf"
    backend = yield from _choose_backend(folder, adapters, settings, outline)
    if backend == LLAMA:
        from sessions.backends.llama_cpp.dry_run import dry_run

        tokenizer, footprint = dry_run(outline, settings)
        yield from _memory_report(footprint, settings)
        yield from template_report(tokenizer)
        return
    if backend:
        try:
            yield from _memory_report(_torch_footprint(backend, folder, settings), settings)
        except StartError as error:
            yield f"Memory: not estimated. {error}"
    try:
        yield from template_report(checkpoint_tokenizer(folder))
    except UnsupportedModel as error:  # Transformers can load more kinds of tokenizer files.
        yield f"Chat template: not checked. {error}"


def _choose_backend(
    folder: Path, adapters: Iterable[Path], settings: UpstreamSettings, outline: Path
) -> Generator[str, None, str | None]:
    """Explain the choice and return the back end. For llama.cpp, write the GGUF's `outline`."""
    for backend, reason in choices(folder, settings):
        if backend == LLAMA:
            problem = conversion_problem(folder, adapters, settings, outline)
        elif backend == EXLLAMA:
            problem = _checkpoint_problem(folder) or exllama_problem()
        elif not (find_spec("torch") and find_spec("transformers")):
            problem = "it is not installed; install chat-sessions with the extra [transformers]"
        else:
            problem = None
        if not problem:
            yield f"Back end: {backend}, as {reason}."
            return backend
        yield f"Not {backend}: {problem}."
    yield "No back end can serve it here."
    return None


def _checkpoint_problem(folder: Path) -> str | None:
    """Why ExLlamaV2 would refuse the checkpoint, whatever the machine."""
    try:
        supported_config(folder)
    except UnsupportedModel as error:
        return str(error).removesuffix(".")
    return None


def conversion_problem(
    folder: Path, adapters: Iterable[Path], settings: UpstreamSettings, outline: Path
) -> str | None:
    """Why the checkpoint or an adapter cannot be converted. If they can, write the `outline`."""
    try:
        write_outline(folder, outline, settings.convert_to, has_weights=_has_weights(settings))
        for adapter in adapters:
            if adapter.is_dir():
                with explain_errors(adapter, "convert {} to GGUF"):
                    lora.plain_config(adapter)
    except UnsupportedModel as error:
        return str(error).removesuffix(".")
    return None


def _has_weights(settings: UpstreamSettings) -> bool:
    """Whether the weights should be on the disk, as opposed to not downloaded yet."""
    from sessions.model_files.hub.cache import complete_model

    hub_name = on_hub(settings.model)
    return not hub_name or complete_model(hub_name, weights=True) is not None


def _torch_footprint(backend: str, folder: Path, settings: UpstreamSettings) -> Footprint:
    stored_bytes = _stored_bytes(folder, on_hub(settings.model))
    if backend == EXLLAMA:
        from sessions.backends.exllama.footprint import estimate
    else:
        from sessions.backends.transformers.footprint import estimate
    return estimate(folder, settings, stored_bytes)


def _stored_bytes(folder: Path, hub_name: HubName | None) -> int | None:
    if hub_name and (listed := preview.weight_bytes(hub_name, folder)):
        return listed
    return sum(file.stat().st_size for file in weight_files(folder)) or None


def _memory_report(footprint: Footprint, settings: UpstreamSettings) -> Iterator[str]:
    yield f"Cache: {footprint.cache_kind}"
    total = (footprint.weights or 0) + (footprint.kv_cache or 0) + footprint.compute
    without = f", without {footprint.not_counted}" if footprint.not_counted else ""
    yield f"Memory: {_size(total)}{without}"
    yield f"  Weights: {_size(footprint.weights)}"
    slots = f"{settings.slots} slots of {footprint.context:,} tokens"
    yield f"  KV cache: {_size(footprint.kv_cache)} for {slots}"
    if footprint.compute:
        yield f"  Compute buffers: {_size(footprint.compute)}"
    limits = [f"{_size(ram_bytes(settings.kv_cache_ram))} of saved KV caches"]
    if footprint.has_recurrent_state or footprint.sliding_window:
        limits.append(f"{_size(ram_bytes(settings.checkpoint_ram))} of checkpoints")
    yield f"Further RAM with use: up to {' and '.join(limits)}"


def _size(size: int | None) -> str:
    if size is None:
        return "not counted"
    return f"{size / 2**30:.2f} GiB" if size >= 2**30 else f"{size / 2**20:.1f} MiB"
