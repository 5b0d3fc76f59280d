"""The prompts that a conversation can still have, which tell what a KV cache may keep."""

from collections.abc import Callable
from contextlib import suppress
from functools import partial

from sessions.conversation.responses.fields import instructions_of, tools_of
from sessions.errors import SessionsError
from sessions.params.sampling import SamplingParams
from sessions.prompt.builder import ChatPrompt, PromptBuilder, Query
from sessions.prompt.renderer import NO_QUERY
from sessions.prompt.tools.syntax import ToolOptions
from sessions.records import Json, Message
from sessions.store.history import History


def remaining_prompts(
    prompts: PromptBuilder, history: History, params: SamplingParams, tool_options: ToolOptions
) -> list[ChatPrompt]:
    """The prompts for a next query, and for the last reply or the awaited one.

    Neither need start with the other, as a new query can drop thoughts or move the window.
    """
    turn_response = history.last_turn_response()
    if tool_options.tools is None:
        tool_options = ToolOptions(tools=tools_of(turn_response))

    def for_turn(visible: History, query: Message | None) -> ChatPrompt:
        turn = Query(
            query,
            action="add" if query else "regenerate",
            tool_options=tool_options,
            instructions=instructions_of(turn_response),
        )
        return prompts.for_turn(visible, turn, params)

    build: Callable[[History, Message | None], ChatPrompt] = for_turn
    last = history.last(1)
    if last and last[0].response and not last[0].is_turn_response:
        build = partial(_for_response, prompts, params, last[0].response)
    found = []
    with suppress(SessionsError):  # The template or the context may refuse either prompt.
        found.append(build(history, NO_QUERY))
    with suppress(SessionsError):
        asked = history if history.awaits_reply() else history.before(history.last_reply().position)
        found.append(build(asked, None))
    return found


def _for_response(
    prompts: PromptBuilder,
    params: SamplingParams,
    response: Json,
    history: History,
    query: Message | None,
) -> ChatPrompt:
    """A chain has the instructions and tools of its last response. Later ones were deleted."""
    body, start = response["body"], response["window_start"]
    truncate = body.get("truncation") == "auto"
    messages = history.since(start) if truncate and start is not None else history.page(None, -1)
    if instructions := instructions_of(body):
        messages.insert(0, Message("system", instructions))
    if query:
        messages.append(query._replace(position=history.next_position()))
    format = history.conversation.format
    return prompts.for_messages(
        format, messages, ToolOptions(tools=tools_of(body)), params, truncate=truncate
    )
