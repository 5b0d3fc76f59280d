"""The prompt of messages that a request has brought, for a model or as a bot."""

from dataclasses import dataclass, replace

from sessions.conversation.bots.meanings import Meanings
from sessions.conversation.bots.persona import Excerpts, as_bot, excerpts, system_of, time_line
from sessions.conversation.memory.topic import topic_of
from sessions.engine.cancellation import Cancellation
from sessions.models.names import Choice, Models
from sessions.params.memory import Memory
from sessions.params.sampling import SamplingParams
from sessions.prompt.builder import Chat, ChatPrompt, Retrieved
from sessions.prompt.renderer import FixedParts, before, last_query_index
from sessions.records import Bot, Conversation, leading_system
from sessions.reply.plan import Profile
from sessions.store.store import Store


@dataclass(frozen=True)
class Answering:
    store: Store
    models: Models
    meanings: Meanings
    memory: Memory

    def choose(self, name: str, owner: str) -> Choice:
        """`Models.choose`, where the name may also be that of one of the owner's bots."""
        wanted = name.strip().removesuffix(":latest")
        if self.models.find(name) or not (bot := self.store.bots.find(owner, wanted)):
            return self.models.choose(name)
        room = Conversation(uuid="", format=bot.format, settings={}, bot=bot)
        return Choice(self.models.for_turn("", room), bot=bot)

    def prompt(
        self,
        profile: Profile,
        chat: Chat,
        params: SamplingParams,
        bot: Bot | None,
        cancellation: Cancellation,
    ) -> ChatPrompt:
        """A front end's own system prompt follows the bot's. It cannot run the bot's tools."""
        if not bot:
            return profile.prompts.for_messages(profile.format, chat, params)
        given = leading_system(chat.messages)
        [system] = system_of(bot)
        text = "\n\n".join(filter(None, [system.content, *(each.content for each in given)]))
        chat = chat._replace(messages=[system._replace(content=text), *chat.messages[len(given) :]])
        bare = as_bot(FixedParts(bot.format, [system], (), params), bot)
        found = self._excerpts(profile, chat, bare, bot, cancellation)
        context = before(found.text, time_line(bot.timezone))
        prompt = profile.prompts.for_messages(
            bot.format, chat, params, lambda fixed: replace(as_bot(fixed, bot), context=context)
        )
        return replace(prompt, retrieved=Retrieved(sources=found.passages))

    def _excerpts(
        self, profile: Profile, chat: Chat, fixed: FixedParts, bot: Bot, cancellation: Cancellation
    ) -> Excerpts:
        budget = min(self.memory.overridden_by(bot.memory).documents, profile.info.context // 4)
        at = last_query_index(chat.messages)
        if at is None or not (budget and bot.has_documents):
            return Excerpts()
        self.store.bots.index(bot)
        meaning = self.meanings.of_query(bot, chat.messages[at].content, cancellation)
        topic = topic_of(fixed, chat.messages[: at + 1])
        with self.store.bots.ranked(bot, topic, meaning) as ranked:
            return excerpts(ranked, budget, profile.prompts.renderer)
