"""Loads a model's weights and makes its context, where the planner puts them."""

import logging
import os
import threading
from collections.abc import Mapping
from contextlib import ExitStack
from pathlib import Path
from typing import Any, NamedTuple

import llama_cpp as llama

from sessions.backends import hardware
from sessions.backends.fit import CARD_MARGIN, Plan
from sessions.backends.footprint import ram_warning
from sessions.backends.llama_cpp import library, parameters
from sessions.backends.llama_cpp.dry_run import DryRun
from sessions.backends.llama_cpp.kernels.loading import Kernels
from sessions.backends.llama_cpp.projector import Projector
from sessions.config.settings import ModelSettings
from sessions.errors import StartError

log = logging.getLogger(__name__)

planning = threading.Lock()
"""Held from reading the free memory until it is taken, so that no two models count on it."""


class Allocation(NamedTuple):
    plan: Plan
    model: Any
    adapters: dict[str, Any]
    context: Any
    head: Any
    """The context of the MTP head, or None."""
    projector: Projector | None
    resources: ExitStack


def allocate(
    dry_run: DryRun,
    path: Path,
    adapters: Mapping[str, Path],
    settings: ModelSettings,
    kernels: Kernels,
) -> Allocation:
    """If a card's memory runs out all the same, plan again with twice the margin."""
    margin = CARD_MARGIN + sum(file.stat().st_size for file in adapters.values())
    plan = dry_run.plan(margin)
    while True:
        _log(plan)
        try:
            return _allocate(plan, dry_run, path, adapters, settings, kernels)
        except library.OutOfMemory as error:
            failed, reason = plan, str(error)
        while plan.usage == failed.usage:
            if margin > max((card.free for card in plan.cards), default=0):
                raise StartError(
                    f"{path.name} does not fit in memory: {reason}. Lower --length, leave out "
                    "--gpu-layers and --cpu-experts, or choose a smaller model or quantisation."
                )
            margin *= 2
            plan = dry_run.plan(margin)
        log.warning("The load ran out of memory (%s). Planning again with less.", reason)


def _log(plan: Plan) -> None:
    for line in plan.describe():
        log.info("%s.", line)
    if warning := ram_warning(plan.ram, hardware.free_memory()):
        log.warning("%s", warning)


def _allocate(
    plan: Plan,
    dry_run: DryRun,
    path: Path,
    adapters: Mapping[str, Path],
    settings: ModelSettings,
    kernels: Kernels,
) -> Allocation:
    layers = {dry_run.cards[card]: share.layers for card, share in plan.cards.items()}
    head = dry_run.head if plan.has_head else None
    with ExitStack() as undo:

        def open_model(file: Path, params: llama.llama_model_params) -> Any:
            model = library.open_model(file, params)
            undo.callback(llama.llama_model_free, model)  # Its adapters go with it.
            return model

        def open_context(model: Any, params: llama.llama_context_params) -> Any:
            if not (context := llama.llama_init_from_model(model, params)):
                library.raise_if_out_of_memory()
                raise StartError(f"Cannot run {path}: {library.failure_reason()}.")
            undo.callback(llama.llama_free, context)
            return context

        is_inside = head is not None and head.path == path
        placed = parameters.for_model(settings, layers, plan.cpu_experts, with_head=is_inside)
        model = head_model = open_model(path, placed)
        opened = {name: _open_adapter(model, file) for name, file in adapters.items()}
        params = parameters.for_context(settings, model, plan.capacity, plan.rollback)
        context, head_context = open_context(model, params), None
        # A head and a projector go where the model's output is.
        last = dict.fromkeys([card for card in layers if layers[card]][-1:], parameters.ALL_LAYERS)
        if head and not is_inside:
            head_model = open_model(head.path, parameters.for_model(settings, last, with_head=True))
        if head:
            params = parameters.for_head(settings, head_model, plan.capacity, context)
            head_context = open_context(head_model, params)
        if projector := _open_projector(dry_run, settings, kernels, next(iter(last), None)):
            undo.callback(projector.close)
        return Allocation(plan, model, opened, context, head_context, projector, undo.pop_all())


def _open_projector(
    dry_run: DryRun, settings: ModelSettings, kernels: Kernels, card: int | None
) -> Projector | None:
    """A model runs without a projector that nobody has asked for, if that does not work."""
    if not dry_run.projector:
        return None
    try:
        projector = Projector(dry_run.projector, dry_run.tokenizer, settings, kernels, card)
    except StartError as error:
        if settings.mmproj or isinstance(error, library.OutOfMemory):
            raise
        log.warning("The model will not see pictures. %s", error)
        return None
    log.info("The model sees pictures, with %s.", dry_run.projector.name)
    return projector


def _open_adapter(model: Any, path: Path) -> Any:
    adapter = llama.llama_adapter_lora_init(model, os.fsencode(path))
    if not adapter:
        library.raise_if_out_of_memory()
        raise StartError(
            f"Cannot load the adapter {path}: {library.failure_reason()}. "
            "Give --lora an adapter that was trained on this model."
        )
    if llama.llama_adapter_get_alora_n_invocation_tokens(adapter):
        raise StartError(f"The adapter {path} is an activated LoRA, which is not supported.")
    return adapter
