"""The bodies and query strings of the native routes."""

from collections.abc import Iterable, Iterator
from dataclasses import replace
from typing import Annotated, Any, ClassVar, Self

from pydantic import AfterValidator, AliasChoices, BeforeValidator, Field, model_validator

from sessions.conversation.setup import Patch, Setup
from sessions.conversation.turn_prompts import Query
from sessions.errors import InvalidRequest
from sessions.params.memory import MemoryFields
from sessions.params.sampling import ChatFields, CompletionCount, SamplingFields, SamplingParams
from sessions.params.validation import MAX_FIELDS, Fields, Integer, as_list, at_most, fold_case
from sessions.prompt.affix_template import EDITABLE_AFFIXES
from sessions.prompt.context_window import Prompt
from sessions.prompt.reply_start import ReplyPrefix
from sessions.records import Bot, Message, Overflow
from sessions.reply.plan import Profile
from sessions.schemas.bots import BotName, Timezone
from sessions.schemas.messages import Messages, Metadata, Speaker, Text, Uuid
from sessions.schemas.pictures import Pictures, with_pictures_apart
from sessions.schemas.tools import ToolFields, Tools
from sessions.store.precondition import Precondition, VersionOf
from sessions.store.speakers import Who

MAX_PAGE_SIZE = 1000

MessageId = Annotated[Integer, Field(ge=1, lt=2**63)]
PageSize = Annotated[Integer, Field(ge=1), AfterValidator(lambda n: min(n, MAX_PAGE_SIZE))]


class PreconditionFields(Fields):
    """What the client last saw. If the conversation has moved on, the request gets 409."""

    if_last: MessageId | None = Field(None, description="The id of the last message.")
    if_updated: str | None = Field(None, description="The conversation's `updated`.")
    if_version: str | None = Field(
        None, description="The version of the conversation, or of the part that is changed."
    )

    sent_back: ClassVar[tuple[str, ...]] = ()
    """Fields that a client may return with what it has read, and mean no condition by."""

    def precondition(self, version_of_part: VersionOf | None = None) -> Precondition:
        misspelt = [pair for pair in self.near_misses() if pair[0] not in self.sent_back]
        for unknown, meant in misspelt:
            if unknown.lower().startswith("if") and meant.startswith("if_"):
                raise InvalidRequest.about(unknown, f"is not a field. Did you mean {meant}?")
        near_miss = misspelt[0] if misspelt else None
        return Precondition(
            self.if_last, self.if_updated, self.if_version, version_of_part, near_miss
        )


class FormatFields(Fields):
    """The format and settings of a conversation or of a bot."""

    prefix: str | None = Field(None, description="The text before each user message.")
    infix: str | None = Field(
        None,
        validation_alias=AliasChoices("infix", "postfix"),
        description="The text after each user message.",
    )
    suffix: str | None = Field(None, description="The text before each assistant message.")
    end: str | None = Field(None, description="The text after each assistant message.")
    template: str | None = Field(
        None, description="A named prompt format, or `model` for the model's chat template."
    )
    settings: ChatFields | None = Field(
        None, description="The conversation's default sampling parameters."
    )
    tools: Tools | None = None
    memory: MemoryFields | None = None
    timezone: Timezone | None = Field(
        None, description="With a zone such as Europe/Oslo, each turn is told the time there."
    )

    def setup(self) -> Setup:
        return Setup(
            template=self.template,
            affixes=self.model_dump(include=set(EDITABLE_AFFIXES), exclude_none=True),
            settings=self.settings.sampling_params() if self.settings else None,
            timezone=self.timezone,
            tools=None if self.tools is None else [tool.declared() for tool in self.tools],
            memory=self.memory.given() if self.memory else {},
        )


class SetupFields(FormatFields, PreconditionFields):
    """A conversation's format and settings."""

    overflow: Annotated[Overflow | None, BeforeValidator(fold_case)] = Field(
        None, description="Whether a full context drops the oldest messages or is an error."
    )
    shared: bool | None = Field(
        None, description="Let this room's lines be recalled in its bot's other rooms."
    )

    sent_back = ("updated", "version")

    def setup(self) -> Setup:
        return replace(super().setup(), overflow=self.overflow, shared=self.shared)


class _ContentFields(Fields):
    """A base of its own, so that errors and `ignored` name these fields before the settings."""

    uuid: Uuid | None = Field(None, description="The conversation's name. Default: a new UUID4.")
    messages: Messages = []  # noqa: RUF012


class PromptBody(SetupFields, _ContentFields):
    """The body of PUT /prompt: a conversation's messages, format and settings."""

    resume: bool = Field(False, description="Keep the history if the conversation exists.")
    bot: BotName | None = Field(None, description="Make the conversation a room of this bot.")

    def setup(self) -> Setup:
        messages = [message.message() for message in self.messages]
        bot = Bot(name=self.bot) if self.bot else None
        return replace(super().setup(), messages=messages, resume=self.resume, bot=bot)

    def near_misses(self) -> Iterator[tuple[str, str]]:
        yield from super().near_misses()
        yield from ((path, "resume") for path in self.ignored() if path.endswith(".resume"))


def _spellings(prefix: str, fields: type[Fields], names: Iterable[str]) -> dict[str, str]:
    """Each name and alias of these fields, with the name under which the field is stored."""
    spellings: dict[str, str] = {}
    for name in names:
        aliases = getattr(fields.model_fields[name].validation_alias, "choices", [name])
        spellings |= {f"{prefix}{alias}": f"{prefix}{name}" for alias in aliases}
    return spellings


_CLEARABLE = (
    _spellings("", SetupFields, [*EDITABLE_AFFIXES, "tools", "template"])
    | _spellings("settings.", ChatFields, ChatFields.model_fields)
    | _spellings("memory.", MemoryFields, MemoryFields.model_fields)
)


def _clearable(name: str) -> str:
    if not (known := _CLEARABLE.get(name.strip().lower())):
        raise ValueError("should name an affix, or a field such as settings.seed or memory.recall")
    return known


class PatchBody(SetupFields):
    """The changes to a conversation. `settings` and `memory` join the stored ones."""

    system: Annotated[list[Text | None], at_most(MAX_FIELDS), BeforeValidator(as_list)] = Field(
        default_factory=list,
        fail_fast=True,
        description="The text of each leading system message. null keeps one.",
    )
    unset: Annotated[
        list[Annotated[str, AfterValidator(_clearable)]],
        at_most(MAX_FIELDS),
        BeforeValidator(as_list),
    ] = Field(
        default_factory=list,
        fail_fast=True,
        description="`settings.NAME`, `memory.NAME`, an affix, `tools` or a room's `template`.",
    )

    def patch(self) -> Patch:
        return Patch(self.setup(), self.system, frozenset(self.unset))


class ContinueBody(ChatFields, ToolFields, PreconditionFields):
    """The options of a turn. On its own, the body of a request to continue the last reply."""

    context: str = Field("", description="Text to put before the query, for this turn only.")
    remember_tools: bool = Field(
        False,
        description="Expect this turn's `tools` in the next turn too, and prefetch with them.",
    )

    may_differ_in_retry = ("context",)

    def as_query(self) -> Query:
        query = Query(None, self.context, "continue", tool_options=self.tool_options())
        return replace(query, remembers_tools=self.remember_tools and self.tools is not None)


class RegenerateBody(ContinueBody):
    """The options of a new reply. On its own, the body of a request to regenerate the last one."""

    reply_prefix: Text = Field("", description="Text that the reply starts with.")
    reply_name: str = Field("", max_length=256, description="The character who replies.")

    def as_query(self) -> Query:
        prefix = ReplyPrefix(self.reply_prefix, name=self.reply_name or None)
        return replace(super().as_query(), action="regenerate", prefix=prefix)


class QueryBody(RegenerateBody):
    """The options of a turn, with its user message."""

    uuid: Uuid | None = None
    query: Text | None = Field(
        None, description="The user's message. Without it, the stored history is answered."
    )
    images: Pictures = []  # noqa: RUF012
    name: str | None = None
    speaker: Speaker | None = None
    metadata: Metadata = None
    pinned: bool = Field(False, description="Keep the user's message in every prompt.")

    @model_validator(mode="before")
    @classmethod
    def _lift_pictures(cls, body: Any) -> Any:
        return with_pictures_apart(body, "query")

    def as_query(self) -> Query:
        message = None
        if self.query is not None or self.images:
            message = Message("user", self.query or "", self.name, images=self.images or ())
            speaker = self.speaker or None
            message = message._replace(speaker=speaker, metadata=self.metadata, pinned=self.pinned)
        return replace(super().as_query(), message=message, action="add")


class ChatBody(QueryBody):
    """The body of POST /chat."""

    uuid: Uuid


class PreviewBody(QueryBody):
    """The request for a prompt preview, with the same fields as POST /chat."""

    parts: bool = Field(False, description="Also return the text split at special tokens.")


class CompleteBody(SamplingFields):
    """The body of POST /complete."""

    query: Text = Field(description="The whole prompt.")
    add_bos: bool = Field(False, description="Start the prompt with exactly one BOS token.")
    encode_special: bool = Field(
        True, description="Encode the text of a special token as that token."
    )
    n: CompletionCount = Field(1, description="The number of completions.")
    echo: bool = Field(False, description="Include the prompt in the text and the logprobs.")

    def sampling_params(self) -> SamplingParams:
        return super().sampling_params().replace(n=self.n, echo=self.echo)

    def to_prompt(self, profile: Profile, params: SamplingParams) -> list[Prompt]:
        for_text = profile.prompts.for_text
        return [for_text(self.query, add_bos=self.add_bos, encode_special=self.encode_special)]


class AppendBody(PreconditionFields):
    """The messages to append to a conversation."""

    messages: Messages


class EditBody(PreconditionFields):
    """The changes to a message."""

    content: Text | None = None
    metadata: Metadata = None
    pinned: bool | None = None

    sent_back = ("version",)


class SummaryBody(PreconditionFields):
    """A summary that replaces the model's."""

    text: Text
    through: MessageId | None = Field(
        None, description="The id of the last message that it covers. Default: as the old summary."
    )


class SpeakerQuery(Fields):
    """The speaker whose messages are erased."""

    name: str = Field("", description="The `name` of the messages, exactly.")
    speaker: str = Field("", description="Or else their `speaker`.")

    @property
    def who(self) -> Who:
        return Who("speaker", self.speaker) if self.speaker else Who("name", self.name)

    @model_validator(mode="after")
    def _is_unrestricted(self) -> Self:
        if bool(self.name) == bool(self.speaker):
            raise InvalidRequest.about("name", "or else speaker is required, but not both.")
        for field in self.ignored():
            if field.lower().startswith(("uuid", "if_", "bot")):
                problem = "does not apply: a speaker is erased from all conversations."
                raise InvalidRequest.about(field, problem)
        return self


class ForkBody(Fields):
    """The name of a fork, and the message at which it ends."""

    uuid: Uuid | None = None
    at: MessageId | None = Field(
        None, description="The id of the last message to copy. Default: all messages."
    )


class CancelBody(Fields):
    """Selects the turn to cancel."""

    turn: str | None = Field(
        None, description="Its Idempotency-Key, or its `id` in /live. Default: the running turn."
    )
    withdraw: bool = Field(
        False, description="Store nothing if the turn has no text yet, or has yet to arrive."
    )


class PageQuery(Fields):
    """The query string of a paginated list."""

    limit: PageSize = 100
    cursor: str = Field("", description="The `next` value of the previous page.")


class SearchQuery(PageQuery):
    """The query string of the list of conversations."""

    q: str = Field("", max_length=1000, description="Words that one message must all contain.")
    everywhere: bool = Field(
        False, description="Also search conversations' names, speakers and tool calls."
    )


class MatchQuery(Fields):
    """The query string of a search in one conversation."""

    q: str = Field("", max_length=1000, description="Words that a message must all contain.")


class MessageQuery(PageQuery):
    """The query string of a conversation's messages."""

    q: str = Field("", max_length=1000, description="Rank the messages by relevance to this text.")
    pinned: bool = Field(False, description="List the pinned messages instead, all in one page.")
    after: MessageId | None = Field(None, description="Start after the message with this id.")
