"""Writing the next rolling summary of a conversation, in as many sittings as it takes."""

import re
from bisect import bisect_left
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from sessions.conversation.prompt.layout import Layout
from sessions.conversation.prompt.summary_step import SummaryStep
from sessions.conversation.records import ConversationId, Summary
from sessions.conversation.runner import ReplyPlan, ReplyRunner
from sessions.conversation.store.store import Store
from sessions.engine.base import CacheOwner, Engine, Finished
from sessions.memory_params import SUMMARY_INSTRUCTION
from sessions.sampling_params import DEFAULT_PARAMS, SamplingParams

_PARAMS = DEFAULT_PARAMS.replace(
    temperature=0,
    # A penalty on the prompt's tokens would suppress the very names that must be kept.
    repetition_penalty=1,
    think_budget=0,
    reasoning="separate",
)
# A small model lists the facts first, and then pads without end. One step's padding must not push
# out all earlier facts, so a step adds at most a third of the budget.
_STEPS_KEPT = 3
_MIN_ADDITION = 32
_MAX_NAME_CHARACTERS = 64
_SENTENCE_END = re.compile(r"[.!?]\s+|[。！？\n]\s*")


@dataclass
class _Draft:
    """What the model has written so far, for one conversation and prompt."""

    conversation_id: ConversationId
    prompt: Sequence[int]
    text: str
    tokens_left: int
    is_complete: bool = False

    def continue_with(self, finished: Finished) -> None:
        """The text of `finished` starts with the draft's."""
        self.text = finished.text.rstrip("\ufffd")  # It may have stopped within a character.
        self.tokens_left -= finished.tokens
        self.is_complete = finished.reason != "cancelled"
        if finished.reason == "length" and (ends := list(_SENTENCE_END.finditer(self.text))):
            self.text = self.text[: ends[-1].end()]


class Summarizer:
    """Keeps an interrupted summary, so that short pauses between turns add up. For one thread."""

    def __init__(self, store: Store) -> None:
        self._store = store
        self._draft: _Draft | None = None

    def work(
        self,
        runner: ReplyRunner,
        engine: Engine,
        conversation_id: ConversationId,
        requested: SamplingParams,
        must_yield: Callable[[], bool],
    ) -> bool:
        """Work on one step until it is stored, or until `must_yield`. False if none is due."""
        with self._store.history(conversation_id) as history:
            conversation = history.conversation
            turn = runner.params.for_conversation(conversation, requested)
            layout = runner.prompts.layout(history, turn)
            step = runner.prompts.summary_step(history, layout)
        if step is None:
            return False
        # These shape the prompt or its KV cache, so they must be those of the cached prompt.
        params = _PARAMS.replace(lora=turn.lora, think=turn.think, template_vars=turn.template_vars)
        prompt = runner.prompts.for_summary(step, params).prompt.tokens
        start = _start_of_list(step) if layout.memory.instruction == SUMMARY_INSTRUCTION else ""
        draft = self._draft
        if not (draft and draft.conversation_id == conversation_id and draft.prompt == prompt):
            given = runner.prompts.for_summary(step, params, start).prompt.size - len(prompt)
            room = step.max_length - given
            if start:
                room = min(room, max(layout.memory.summary // _STEPS_KEPT, _MIN_ADDITION))
            draft = self._draft = _Draft(conversation_id, prompt, start, room)
        if not draft.is_complete:
            params = params.replace(max_length=max(draft.tokens_left, 1))
            chat = runner.prompts.for_summary(step, params, draft.text)
            cache_owner = CacheOwner(*conversation_id.key)
            plan = ReplyPlan(chat, params, cache_owner, revision=conversation.revision)
            draft.continue_with(runner.run_in_background(engine, plan, must_yield))
        if draft.is_complete:
            # Greedy decoding can loop, and the repeats must not push anything out.
            lines = dict.fromkeys(draft.text.strip().splitlines())
            text = _newest_part("\n".join(lines), layout)
            is_empty = draft.text.strip() in ("", start)
            summary = Summary(step.view.frame.summary if is_empty else text, step.end)
            if self._store.set_next_summary(conversation_id, conversation, summary):
                self._draft = None
        return True


def _start_of_list(step: SummaryStep) -> str:
    """The earlier summary, and the start of one more fact, for the model to go on from.

    Left to itself, a small model garbles the earlier facts, copies the chat line by line, or writes
    "You have a cat", which it later takes for its own.
    """
    speakers = (message.name for message in step.view.messages if message.role == "user")
    name = " ".join((next(speakers) or "")[:_MAX_NAME_CHARACTERS].split()) or "The user"
    return f"{step.view.frame.summary}\n- {name} mentioned that".lstrip()


def _newest_part(text: str, layout: Layout) -> str:
    """Drop sentences from the front until the rest fits. Recall can still find those facts.

    The earlier summary comes first, so cutting the end would keep a full one from changing.
    """
    starts = [0, *(found.end() for found in _SENTENCE_END.finditer(text))]
    first = bisect_left(starts, True, key=lambda start: layout.fits_as_summary(text[start:]))
    return text[starts[min(first, len(starts) - 1)] :] or text
