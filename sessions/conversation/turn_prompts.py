"""The prompts of a stored conversation: that of a turn, and the start of the next one's."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Literal

from sessions.conversation.bots.persona import as_bot, system_of, time_line
from sessions.conversation.layout import FittedPrompt, Layout
from sessions.conversation.memory.summary_step import backlog_end
from sessions.engine.base import Prefix
from sessions.errors import InvalidRequest
from sessions.params.memory import Memory
from sessions.params.sampling import SamplingParams
from sessions.prompt.builder import ChatPrompt, PromptBuilder
from sessions.prompt.renderer import NO_PREFIX, FixedParts, before
from sessions.prompt.reply_start import ReplyPrefix
from sessions.prompt.tools.syntax import ToolOptions
from sessions.records import Json, Message, leading_system
from sessions.store.bots.vectors import Meaning
from sessions.store.history import History


@dataclass(frozen=True)
class Query:
    """What a turn adds to a conversation's prompt."""

    message: Message | None
    """None answers the history as it is."""
    context: str = ""
    """Text for this prompt alone. It is not stored."""
    action: Literal["add", "regenerate", "continue"] = "add"
    """Whether the reply is a new message, replaces the last reply, or extends the last reply."""
    prefix: ReplyPrefix = NO_PREFIX
    tool_options: ToolOptions = field(default_factory=ToolOptions)
    earlier: Sequence[Message] = ()
    """Further new messages, such as tool results. They go before `message`."""
    instructions: str = ""
    """System text for this prompt alone, after the stored system prompt."""
    remembers_tools: bool = False
    """The next turn is expected to bring the same tools, so they are stored."""
    meaning: Meaning | None = None

    @property
    def messages(self) -> list[Message]:
        return [*self.earlier, self.message] if self.message else list(self.earlier)


class TurnPrompts:
    """One snapshot of a conversation, for one model. Valid as long as `history` is."""

    def __init__(self, prompts: PromptBuilder, history: History, default_memory: Memory) -> None:
        self._prompts = prompts
        self._history = history
        self._memory = default_memory.overridden_by(history.conversation.in_force.memory)

    def for_turn(self, query: Query, params: SamplingParams) -> tuple[ChatPrompt, FittedPrompt]:
        """The context window moves if it has to."""
        history = self._history
        if not (query.messages or query.action != "add" or history.awaits_reply()):
            problem = "is required, as no user message or tool result came since the last reply."
            raise InvalidRequest.about("query", problem)
        conversation = history.conversation.in_force
        tool_options = query.tool_options.with_declared(conversation.tools)
        numbered = enumerate(query.messages, history.next_position() if query.messages else 0)
        pending = [message._replace(position=position) for position, message in numbered]
        system = history.system
        if conversation.message_count == len(system):  # New system messages join the prompt's.
            system = leading_system([*system, *pending])
            pending = pending[len(system) - len(history.system) :]
        fixed = self._fixed(system, query.instructions, tool_options.tools or (), params)
        context = before(query.context, time_line(conversation.timezone))
        fixed = replace(fixed, prefix=query.prefix, context=context)
        fitted = self._layout(fixed).fit(pending, query.meaning)
        fixed, messages = fitted.parts
        shown = len(system) + len(fixed.pins_outside(messages)) + len(messages)
        dropped = conversation.message_count + len(query.messages) - shown
        chat = self._prompts.chat_prompt(
            fitted.prompt, fitted.parts, fitted.window, dropped, tool_options
        )
        chat = replace(
            chat,
            retrieved=fitted.retrieved,
            quotable=fitted.retrieved_tokens,
            context=fitted.context,
        )
        return chat, fitted

    def next_layout(self, params: SamplingParams) -> Layout:
        """The layout that the next turn is expected to have.

        A client of the Responses API sends its instructions and tools again with every turn.
        """
        conversation, last = self._history.conversation.in_force, self._history.last_generated()
        response = last.response if last and last.response and last.response.is_turn else None
        instructions, tools = (response.instructions, response.tools) if response else ("", None)
        declared = conversation.turn_tools or conversation.tools
        tools_shown = ToolOptions(tools=tools).with_declared(declared).tools or ()
        return self._layout(self._fixed(self._history.system, instructions, tools_shown, params))

    def next_prefixes(self, params: SamplingParams) -> list[Prefix]:
        """The tokens that the next prompt will start with, whatever its query.

        If the context is nearly full, the start of the next context window follows. That waits
        for its summary, unless the next turn may need it.
        """
        layout = self.next_layout(params)
        if layout.is_in_tool_loop_with_own_text():
            return []
        windows = layout.next_windows()
        prefixes = []
        if windows.current:
            prefixes.append(self._prompts.before_query(windows.current, windows.prompt))
        has_summary = backlog_end(self._history, layout, windows) is None
        if windows.next and (windows.is_move_imminent or has_summary):
            prefixes.append(self._prompts.before_query(windows.next))
        usable = [each for each in prefixes if 0 < len(each.tokens) < layout.context]
        revision = self._history.conversation.cache_revision()
        return [each._replace(later=n > 0, revision=revision) for n, each in enumerate(usable)]

    def _fixed(
        self,
        system: Sequence[Message],
        instructions: str,
        tools: Sequence[Json],
        params: SamplingParams,
    ) -> FixedParts:
        """A room's own system prompt replaces its bot's, and its own opening the bot's examples."""
        conversation = self._history.conversation.in_force
        conversation.require_bot()
        if (bot := conversation.bot) and not any(message.content for message in system):
            system = system_of(bot)
        fixed = FixedParts(
            conversation.format, _with_instructions(system, instructions), tools, params
        )
        if bot and any(pin.position < 0 for pin in self._history.pinned()):
            bot = replace(bot, messages=())
        return as_bot(fixed, bot) if bot else fixed

    def _layout(self, fixed: FixedParts) -> Layout:
        return Layout(self._prompts.renderer, self._history, fixed, self._memory)


def _with_instructions(system: Sequence[Message], instructions: str) -> Sequence[Message]:
    """Add the instructions to the last system message, as many templates take only one."""
    if not instructions:
        return system
    *earlier, last = system or [Message("system", "")]
    return [*earlier, last._replace(content=before(last.content, instructions))]
