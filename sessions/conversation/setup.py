"""What a request asks to change in a conversation's format, settings and system prompt."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import zip_longest
from typing import Any

from sessions.errors import Conflict, InvalidRequest
from sessions.params.sampling import NO_CONSTRAINT, SamplingParams
from sessions.prompt.affix_template import Templates
from sessions.records import INHERITED, Bot, Conversation, Json, Message, Overflow


@dataclass(frozen=True, kw_only=True)
class Setup:
    """The content of PUT /prompt. A field that is None or empty was left out."""

    messages: Sequence[Message] = ()
    template: str | None = None
    affixes: Mapping[str, str] = field(default_factory=dict)
    settings: SamplingParams | None = None
    overflow: Overflow | None = None
    tools: Sequence[Json] | None = None
    memory: Json = field(default_factory=dict)
    resume: bool = False
    metadata: Mapping[str, str] = field(default_factory=dict)
    """For a new conversation."""
    bot: Bot | None = None
    shared: bool | None = None
    timezone: str | None = None

    def applied_to(self, old: Conversation, templates: Templates) -> Conversation:
        if self.bot and old.bot and self.bot.key != old.bot.key:
            problem = f"This conversation is a room of the bot {old.bot.name!r}."
            raise Conflict(f"{problem} Give this bot's room another uuid.", field="bot")
        old = replace(old, bot=self.bot or old.bot)
        if self.shared and not old.bot:
            raise InvalidRequest.about("shared", "applies only to a bot's room. Give `bot` too.")
        format = old.format
        if self.template or self.affixes:
            format = templates.choose(self.template, self.affixes, old.in_force.format)
        return replace(
            old,
            format=format,
            inherits_tools=old.inherits_tools and self.tools is None,
            shared=old.shared if self.shared is None else self.shared,
            timezone=old.timezone if self.timezone is None else self.timezone,
            settings=old.settings if self.settings is None else self.settings.given(),
            overflow=self.overflow or old.overflow,
            tools=old.tools if self.tools is None else self.tools,
            memory={**old.memory, **self.memory},
        )


@dataclass(frozen=True)
class Patch:
    """The content of PATCH /sessions/UUID. Unlike a PUT's, its settings join the stored ones."""

    setup: Setup
    system: Sequence[str | None] = ()
    """The text of each leading system message. None keeps one."""
    unset: Collection[str] = ()
    """`settings.NAME`, `memory.NAME`, an affix, `tools` or `template`. These are cleared first."""

    @property
    def changes_settings(self) -> bool:
        return bool(self.setup.settings) or any(each.startswith("settings.") for each in self.unset)

    def applied_to(self, old: Conversation, templates: Templates) -> Conversation:
        restored = {k: v for k, v in templates.overridden(old.format).items() if k in self.unset}
        cleared = replace(
            old,
            format=templates.choose(None, restored, old.format),
            memory=self._without_unset("memory", old.memory),
        )
        if "tools" in self.unset:
            cleared = replace(cleared, tools=(), inherits_tools=True)
        if "template" in self.unset and old.bot:
            cleared = replace(cleared, format=INHERITED)
        new = self.setup.applied_to(cleared, templates)
        return replace(new, settings=self.settings_over(old.settings))

    def settings_over(self, stored: Json) -> dict[str, Any]:
        """A new constraint replaces the stored one, as the two would exclude each other."""
        kept = self._without_unset("settings", stored)
        if not (given := self.setup.settings):
            return kept
        if given.constraint:
            kept = {name: value for name, value in kept.items() if name not in NO_CONSTRAINT}
        return kept | given.given()

    def system_over(self, stored: Sequence[Message]) -> list[Message]:
        messages = []
        for old, text in zip_longest(stored, self.system):
            if text is not None:
                messages.append(old._replace(content=text) if old else Message("system", text))
            elif old:
                messages.append(old)
        return messages

    def _without_unset(self, group: str, values: Json) -> dict[str, Any]:
        return {k: v for k, v in values.items() if f"{group}.{k}" not in self.unset}
