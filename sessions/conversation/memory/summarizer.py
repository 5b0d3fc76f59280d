"""Writing the next rolling summary of a conversation, in as many sittings as it takes."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from sessions.conversation.layout import Layout
from sessions.conversation.memory.attribution import Attribution
from sessions.conversation.memory.summary_step import SummaryStep, next_step
from sessions.conversation.turn_prompts import TurnPrompts
from sessions.engine.base import Finished
from sessions.engine.held import ALL
from sessions.models.lease import LoadedChat
from sessions.params.memory import Memory
from sessions.params.sampling import DEFAULT_PARAMS, SamplingParams
from sessions.records import Conversation, ConversationId
from sessions.reply.generate import generate_in_background
from sessions.reply.plan import Plan
from sessions.store.store import Store
from sessions.summary import SENTENCE_END, Part, Summary

_PARAMS = DEFAULT_PARAMS.replace(temperature=0, self_repeat_penalty=0, think=False)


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
        if finished.reason == "length" and (ends := list(SENTENCE_END.finditer(self.text))):
            self.text = self.text[: ends[-1].end()]


class Summarizer:
    """Keeps an interrupted summary, so that short pauses between turns add up. For one thread."""

    def __init__(self, store: Store, memory: Memory) -> None:
        self._store = store
        self._memory = memory
        self._draft: _Draft | None = None

    def work(
        self,
        model: LoadedChat,
        conversation_id: ConversationId,
        requested: SamplingParams,
        must_yield: Callable[[], bool],
    ) -> bool:
        """Work on one step until it is stored, or until `must_yield`. False if none is due."""
        profile = model.profile
        with self._store.history(conversation_id) as history:
            conversation = history.conversation
            turn = profile.params.for_conversation(conversation, requested)
            layout = TurnPrompts(profile.prompts, history, self._memory).next_layout(turn)
            step = next_step(profile.prompts.renderer, history, layout)
        if step is None:
            return False
        written = ""
        if step.parts:
            params = _PARAMS.replace(lora=turn.lora)
            prompt = profile.prompts.for_summary(step.parts, params).prompt.tokens
            draft = self._draft
            if not (draft and draft.conversation_id == conversation_id and draft.prompt == prompt):
                draft = self._draft = _Draft(conversation_id, prompt, step.start, step.max_length)
            if not draft.is_complete:
                params = params.replace(max_length=max(draft.tokens_left, 1))
                chat = profile.prompts.for_summary(step.parts, params, draft.text)
                cache_owner = conversation_id.cache_owner
                plan = Plan(
                    profile,
                    chat,
                    params,
                    cache_owner,
                    revision=conversation.cache_revision(),
                    held=ALL,
                )
                draft.continue_with(generate_in_background(model.engine.submit, plan, must_yield))
            if not draft.is_complete:
                return True
            written = draft.text
        summaries = _with_part(conversation, layout, step, written)
        if self._store.set_summaries(conversation_id, conversation, *summaries):
            self._draft = None
        return True


def _with_part(
    conversation: Conversation, layout: Layout, step: SummaryStep, written: str
) -> tuple[Summary | None, Summary | None]:
    """The summary and the next summary. A part that was outdated comes back at once."""
    lines = [line for line in written.splitlines() if line.strip() not in ("", step.start)]
    if step.start:  # The lines are a list of facts, each from one of the messages.
        lines = [*map(Attribution(step.messages).corrected, lines)]
    # Greedy decoding can loop, and the repeats must not push anything out.
    part = Part("\n".join(dict.fromkeys(lines)).strip() or step.earlier, step.source)

    def extended(summary: Summary) -> Summary:
        return summary.with_part(part).fitted(layout.fits_as_summary)

    def mended(summary: Summary | None) -> Summary | None:
        return extended(summary) if summary and summary.is_outdated_in(step.source) else summary

    current, following = conversation.summary, conversation.next_summary
    if any(summary and summary.outdated for summary in (current, following)):
        return mended(current), mended(following)
    return current, extended(following or current or Summary((), step.source.start))
