"""The bodies and query strings of the native routes."""

from dataclasses import replace
from typing import Annotated, Literal

from pydantic import (
    AfterValidator,
    AliasChoices,
    BeforeValidator,
    Field,
)

from sessions.conversation.conversations import Setup
from sessions.conversation.prompt.builder import Query
from sessions.conversation.records import Message, Overflow
from sessions.conversation.schemas.messages import Messages, Metadata, Text, Uuid
from sessions.conversation.schemas.tools import ToolFields, Tools
from sessions.sampling_params import CompletionCount, SamplingFields
from sessions.validation import Fields, Integer, fold_case

MAX_PAGE_SIZE = 1000


class PromptBody(Fields):
    uuid: Uuid | None = None
    messages: Messages = []  # noqa: RUF012
    prefix: str | None = None
    infix: str | None = Field(None, validation_alias=AliasChoices("infix", "postfix"))
    suffix: str | None = None
    end: str | None = None
    template: str | None = None
    settings: SamplingFields | None = None
    overflow: Annotated[Overflow | None, BeforeValidator(fold_case)] = None
    tools: Tools | None = None
    resume: bool = False

    def setup(self) -> Setup:
        return Setup(
            messages=[message.message() for message in self.messages],
            template=self.template,
            affixes=self.model_dump(
                include={"prefix", "infix", "suffix", "end"}, exclude_none=True
            ),
            settings=self.settings.sampling_params() if self.settings else None,
            overflow=self.overflow,
            tools=None if self.tools is None else [tool.declared() for tool in self.tools],
            resume=self.resume,
        )


class RegenerateBody(SamplingFields, ToolFields):
    context: str = ""
    reasoning: Annotated[Literal["inline", "separate"], BeforeValidator(fold_case)] = "inline"

    def as_query(self) -> Query:
        return Query(
            None, self.context, True, self.tool_options(reasoning=self.reasoning == "separate")
        )


class QueryBody(RegenerateBody):
    uuid: Uuid | None = None
    query: Text | None = None
    name: str | None = None
    metadata: Metadata = None

    def as_query(self) -> Query:
        said = Message("user", self.query or "", self.name, metadata=self.metadata)
        return replace(
            super().as_query(), message=None if self.query is None else said, regenerates=False
        )


class ChatBody(QueryBody):
    uuid: Uuid


class PreviewBody(QueryBody):
    parts: bool = False


class CompleteBody(SamplingFields):
    query: Text
    add_bos: bool = False
    encode_special: bool = True
    n: CompletionCount = 1
    echo: bool = False


class AppendBody(Fields):
    messages: Messages


class EditBody(Fields):
    content: Text | None = None
    metadata: Metadata = None


class ForkBody(Fields):
    uuid: Uuid | None = None
    at: Annotated[Integer, Field(ge=1, lt=2**63)] | None = None


class CancelBody(Fields):
    turn: str | None = None


class PageQuery(Fields):
    limit: Annotated[Integer, Field(ge=1), AfterValidator(lambda n: min(n, MAX_PAGE_SIZE))] = 100
    cursor: str = ""


class SearchQuery(PageQuery):
    q: str = Field("", max_length=1000)
