"""The part of `sessions doctor` about the model: its back end, memory and chat template."""

import tempfile
from collections.abc import Iterator
from pathlib import Path

from sessions.backends import hardware
from sessions.backends.footprint import Footprint, ram_warning, size_text
from sessions.backends.loader import checkpoint_tokenizer, find_adapters, load_tokenizer
from sessions.backends.runtimes import RUNTIMES, Candidate, find_draft_model
from sessions.backends.selection import choices
from sessions.config.settings import UpstreamSettings
from sessions.engine.kv_cache.tiers import ram_bytes
from sessions.errors import StartError
from sessions.model_files import gguf_names
from sessions.model_files.checkpoint.files import UnsupportedModel
from sessions.model_files.headers import check_not_truncated
from sessions.model_files.hub import preview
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
    adapters = find_adapters(settings.lora)
    path = find_model(settings.model, weights=False)
    for source in (path, *adapters.values()):
        check_not_truncated(source)
    if settings.uses_draft_model:
        is_counted = not path.is_dir() and _gguf_draft(settings)
        yield f"Draft model: {settings.draft_model}{'' if is_counted else ', not counted below'}"
    with tempfile.TemporaryDirectory() as scratch:
        if path.is_dir():
            yield from _checkpoint_report(
                Candidate(path, adapters, settings, Path(scratch)), settings
            )
        else:
            yield from _gguf_report(path, settings, Path(scratch))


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
    from sessions.backends.llama_cpp.dry_run import DryRun

    [(backend, reason)] = choices(path, settings)
    yield f"Back end: {backend}, as {reason}."
    hub_name = on_hub(settings.model)
    parts = [path.with_name(part) for part in gguf_names.split_parts(path.name)]
    if hub_name and not all(part.exists() for part in parts):
        yield f"File: {path.name}, which is not downloaded yet"
        path = preview.gguf_outline(hub_name, path, scratch)
    else:
        yield f"File: {path}"
    dry_run = DryRun(path, settings, _gguf_draft(settings))
    yield from _memory_report(dry_run.footprint(), settings)
    yield from template_report(dry_run.tokenizer)


def _gguf_draft(settings: UpstreamSettings) -> Path | None:
    """Only a draft model that needs no download and no conversion is counted."""
    path = find_draft_model(settings, weights=False) if settings.uses_draft_model else None
    return path if path and path.is_file() else None


def _checkpoint_report(candidate: Candidate, settings: UpstreamSettings) -> Iterator[str]:
    tokenizer = None
    for backend, reason in choices(candidate.folder, settings):
        if problem := RUNTIMES[backend].why_not(candidate):
            yield f"Not {backend}: {problem}."
            continue
        yield f"Back end: {backend}, as {reason}."
        try:
            tokenizer, footprint = RUNTIMES[backend].dry_run(candidate)
            yield from _memory_report(footprint, settings)
        except StartError as error:
            yield f"Memory: not estimated. {error}"
        break
    else:
        yield "No back end can serve it here."
    try:
        yield from template_report(tokenizer or checkpoint_tokenizer(candidate.folder))
    except UnsupportedModel as error:  # Transformers can load more kinds of tokenizer files.
        yield f"Chat template: not checked. {error}"


def _memory_report(footprint: Footprint, settings: UpstreamSettings) -> Iterator[str]:
    yield f"Cache: {footprint.cache_kind}"
    without = f", without {footprint.not_counted}" if footprint.not_counted else ""
    yield f"Memory: {size_text(footprint.total)}{without}"
    yield f"  Weights: {size_text(footprint.weights)}"
    slots = footprint.capacity.describe(settings.slots)
    yield f"  KV cache: {size_text(footprint.kv_cache)} for {slots}"
    if footprint.compute:
        yield f"  Compute buffers: {size_text(footprint.compute)}"
    yield from footprint.placement
    if warning := ram_warning(footprint.ram, hardware.free_memory()):
        yield f"Warning: {warning}"
    limits = [f"{size_text(ram_bytes(settings.kv_cache_ram))} of saved KV caches"]
    if footprint.has_recurrent_state or footprint.sliding_window:
        limits.append(f"{size_text(ram_bytes(settings.checkpoint_ram))} of checkpoints")
    yield f"Further RAM with use: up to {' and '.join(limits)}"
