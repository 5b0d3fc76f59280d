"""Plans where a GGUF model goes, with its companions, from their headers alone."""

import logging
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import NamedTuple

import llama_cpp as llama

from sessions.backends import hardware
from sessions.backends.capacity import Capacity, capacities, context_length
from sessions.backends.drafted import check_vocabulary, draft_settings
from sessions.backends.fit import CARD_MARGIN, Buffers, Layer, Plan, Planner, Sizes
from sessions.backends.footprint import Footprint
from sessions.backends.llama_cpp import devices, parameters
from sessions.backends.llama_cpp.outline import Outline, Weights, tensor_sizes
from sessions.config.settings import ModelSettings
from sessions.errors import StartError
from sessions.model_files import gguf_names
from sessions.model_files.source import find_companion, find_projector

log = logging.getLogger(__name__)

_ROLLBACKS = (3, 1)
"""The best first. Each token that recurrent state can take back costs a copy of that state."""
_ENCODER_BUFFER = 384 * 2**20  # An allowance, as libmtmd's C interface cannot tell its size.
_DRAFTING_TOLERANCE = 1.2  # Drafts make up for a fifth more weights on the CPU.


class _Drafting(NamedTuple):
    has_head: bool = False
    rollback: int = 0


class DryRun:
    def __init__(
        self,
        path: Path,
        settings: ModelSettings,
        draft: Path | None = None,
        capacity: Capacity | None = None,
    ) -> None:
        """`draft` is the file of `--draft-model`. With `capacity`, no other is tried."""
        shares = settings.tensor_split
        if shares and (min(shares) < 0 or not any(shares)):
            raise StartError("--tensor-split takes a share for each GPU, such as 3,1.")
        self._settings = settings
        self.cards = devices.usable_cards(settings)
        self._target = self._outline(path)
        self.tokenizer = self._target.tokenizer
        self._model = model = self._target.model
        if llama.llama_model_has_encoder(model) or llama.llama_model_is_diffusion(model):
            raise self._not_causal()
        if self._target.is_only_a_head:
            raise StartError(f"{path.name} is an MTP head. Give --model the model that it is for.")
        self._capacities = [capacity] if capacity else self._default_capacities()
        self._buffers: dict[tuple[_Drafting, Capacity], Buffers] = {}
        self.head: Outline | None = None
        self._draft: Outline | None = None
        if draft:
            given = self._checked(self._outline(draft))
            self.head, self._draft = (given, None) if given.is_only_a_head else (None, given)
        elif settings.speculative_decoding:
            self.head = self._own_head()
        self.projector = find_projector(path, settings.mmproj) if settings.may_see else None

    def plan(self, margin: int = CARD_MARGIN) -> Plan:
        """With the best drafting that costs little in placement, and nothing in context."""
        best, *lesser = self._ways_to_draft()
        first = self._plan(best, margin)
        if not lesser or self._is_ideal(first):
            return first
        *others, least = [self._plan(drafting, margin) for drafting in lesser]
        return next(
            plan
            for plan in (first, *others, least)
            if plan.excess <= least.excess
            and plan.cpu_weights <= _DRAFTING_TOLERANCE * least.cpu_weights
            and plan.capacity.window >= least.capacity.window
        )

    def fits(self) -> bool:
        """Whether more free memory would neither speed it up nor lengthen its conversations."""
        return self._is_ideal(self.plan())

    def footprint(self) -> Footprint:
        plan, model = self.plan(), self._model
        buffers = self._buffers_at(_Drafting(plan.has_head, plan.rollback), plan.capacity)
        is_recurrent = llama.llama_model_is_recurrent(model)
        return Footprint(
            capacity=plan.capacity,
            has_attention=not is_recurrent,
            has_recurrent_state=is_recurrent or llama.llama_model_is_hybrid(model),
            sliding_window=llama.llama_model_n_swa(model),
            weights=self._weights(plan.has_head).total,
            kv_cache=sum(buffers.caches),
            compute=buffers.compute + buffers.staging,
            placement=list(plan.describe() if self.cards else plan.describe_drafting()),
            ram=plan.ram,
        )

    def _outline(self, path: Path) -> Outline:
        return Outline(path, self._settings, list(self.cards.values()))

    def _default_capacities(self) -> list[Capacity]:
        trained = self.tokenizer.trained_context
        learned = llama.llama_model_rope_type(self._model) == llama.LLAMA_ROPE_TYPE_NONE
        share = context_length(self._settings, trained, learned=learned)
        can_share = parameters.can_share(self._settings, self._model, share)
        return list(capacities(self._settings, share, trained, can_share=can_share))

    def _own_head(self) -> Outline | None:
        if self._target.has_head:
            return self._target
        if file := find_companion(self._target.path, gguf_names.MTP_HEAD):
            try:
                if (head := self._checked(self._outline(file))).is_only_a_head:
                    return head
            except StartError as error:
                log.warning("%s is not used. %s", file.name, error)
        return None

    def _checked(self, draft: Outline) -> Outline:
        check_vocabulary(self.tokenizer, draft.tokenizer, draft.path.name)
        widths = {llama.llama_model_n_embd_out(each) for each in (self._model, draft.model)}
        if draft.is_only_a_head and (len(widths) > 1 or len(draft.tokenizer) < len(self.tokenizer)):
            raise StartError(f"The MTP head {draft.path.name} is for a model of another size.")
        return draft

    def _ways_to_draft(self) -> list[_Drafting]:
        """The best first. What `--draft-model` names is never left out."""
        if not (self.head or self._draft):
            return [_Drafting()]
        # Without a shared KV cache, llama.cpp splits batches in ways that lose snapshots.
        can_roll_back = llama.llama_model_is_hybrid(self._model) and self._capacities[0].is_shared
        rollbacks = _ROLLBACKS if can_roll_back else (0,)
        ways = [_Drafting(self.head is not None, rollback) for rollback in rollbacks]
        return ways if self._settings.draft_model else [*ways, _Drafting()]

    def _is_ideal(self, plan: Plan) -> bool:
        is_forced = self._settings.gpu_layers >= 0 or self._settings.cpu_experts >= 0
        spills = bool(self.cards and plan.cpu_weights) and not is_forced
        return not (spills or plan.excess or plan.capacity.window < self._capacities[0].window)

    def _plan(self, drafting: _Drafting, margin: int) -> Plan:
        embeddings, layers, largest_tensor = self._weights(drafting.has_head)
        sizes = Sizes(embeddings, layers, partial(self._buffers_at, drafting), largest_tensor)
        planner = Planner(sizes, self._settings, list(self.cards), hardware.free_memory(), margin)
        plan = planner.plan(self._capacities)
        return replace(plan, has_head=drafting.has_head, rollback=drafting.rollback)

    def _weights(self, has_head: bool) -> Weights:
        """Those of a further file count with the output, as they go to the same device."""
        weights = self._target.weights(with_head=has_head and self.head is self._target)
        further = self.head if has_head and self.head is not self._target else self._draft
        added = _total(further) if further else 0
        if self.projector:
            added += sum(size for _, size in tensor_sizes(self.projector)) + _ENCODER_BUFFER
        *layers, output = weights.layers
        return weights._replace(layers=[*layers, Layer(output.dense + added)])

    def _buffers_at(self, drafting: _Drafting, capacity: Capacity) -> Buffers:
        if (drafting, capacity) not in self._buffers:
            self._buffers[drafting, capacity] = self._measure(drafting, capacity)
        return self._buffers[drafting, capacity]

    def _measure(self, drafting: _Drafting, capacity: Capacity) -> Buffers:
        params = parameters.for_context(self._settings, self._model, capacity, drafting.rollback)
        with self._target.context(params) as (context, buffers):
            if not llama.llama_get_memory(context):
                raise self._not_causal()
            if self._draft:
                return buffers.plus(self._draft_buffers(self._draft, capacity))
            if not (self.head and drafting.has_head):
                return buffers
            params = parameters.for_head(self._settings, self.head.model, capacity, context)
            with self.head.context(params) as (_, heads):
                has_own_cache = parameters.has_own_cache(self.head.model)
                return buffers.plus(heads if has_own_cache else heads._replace(caches=()))

    def _draft_buffers(self, draft: Outline, capacity: Capacity) -> Buffers:
        settings = draft_settings(self._settings, capacity.window)
        with draft.context(parameters.for_context(settings, draft.model, capacity)) as (_, buffers):
            return buffers

    def _not_causal(self) -> StartError:
        return StartError(
            f"{self._settings.model} is not a causal language model, so it cannot be served."
        )


def _total(outline: Outline) -> int:
    return outline.weights(with_head=outline.is_only_a_head).total
