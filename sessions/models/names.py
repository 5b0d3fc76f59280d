"""From the name in a request to one of the offered models."""

from collections.abc import Iterable
from typing import NamedTuple

from sessions.errors import InvalidRequest, NotFound
from sessions.models.model import Model
from sessions.params.sampling import SamplingFields, SamplingParams
from sessions.records import Bot, Conversation

_SHAPE_THE_REPLY = ("stream", "reasoning", "logprobs")  # Each API has its own way.
_NO_CHAT = "an embedding model"
_HOW_TO_ADD_EMBEDDINGS = (
    "Start the server with --embedding-model sentence-transformers/all-MiniLM-L6-v2, "
    "or add a [models.NAME] table with `embedding = true` to its configuration."
)


class Choice(NamedTuple):
    model: Model
    adapter: str = ""
    """If the name chose one."""
    bot: Bot | None = None

    def under(self, requested: SamplingParams) -> SamplingParams:
        """A request's parameters over this adapter, or over this bot's settings."""
        if self.bot:
            given = {k: v for k, v in self.bot.settings.items() if k not in _SHAPE_THE_REPLY}
            return SamplingParams.from_stored(given).overridden_by(requested)
        is_chosen = self.adapter and "lora" not in requested.model_fields_set
        return requested.replace(lora=self.adapter) if is_chosen else requested

    def name_for(self, requested: SamplingFields) -> str:
        """The name of the model or adapter, for the reply to report."""
        if self.bot:
            return self.bot.name
        has_own = "lora" in requested.model_fields_set
        return self.model.name_with(requested.lora if has_own else self.adapter)


class Models:
    """The offered models. Any thread may use them."""

    def __init__(self, default: Model) -> None:
        self.default = default
        self.offered = [default]
        """The default model comes first. A reload replaces the list."""

    def of_kind(self, *, is_embedding: bool = False) -> list[Model]:
        return [model for model in self.offered if model.config.is_embedding == is_embedding]

    def find(self, name: str) -> Choice | None:
        """`name` is a model's, `MODEL:ADAPTER`, or that of an adapter of the default model."""
        if model := self._named(name):
            return Choice(model)
        for adapter in (name, name.removesuffix(":latest")):
            if adapter in self.default.adapters:
                return Choice(self.default, adapter)
        model_name, _, adapter = name.rpartition(":")
        if not (model := self._named(model_name)):
            return None
        # Only an upstream knows its adapters, so the name is checked once it has been reached.
        may_exist = model.config.settings.upstream and not model.profile
        return Choice(model, adapter) if may_exist or adapter in model.adapters else None

    def require(self, name: str) -> Choice:
        if not (choice := self.find(name)):
            raise _not_found(self.offered)
        return choice

    def choose(self, name: str, *, is_embedding: bool = False) -> Choice:
        """For a compatible API. Its clients must name a model, so a sole one takes any name."""
        kind = self.of_kind(is_embedding=is_embedding)
        choice = self.find(name)
        if choice and choice.model in kind:
            return choice
        if choice:
            problem = "a chat model, which gives no embeddings" if is_embedding else _NO_CHAT
            raise InvalidRequest.about("model", f"{name!r} is {problem}. {_choices(kind)}")
        if len(kind) == 1 or (kind and not name.strip()):
            return Choice(kind[0])
        if not kind:
            raise NotFound(f"No embedding model is configured. {_choices(kind)}", field="model")
        raise _not_found(kind)

    def for_turn(self, requested: str = "", conversation: Conversation | None = None) -> Model:
        """For the native API: the request's model, or else the conversation's, or the default."""
        stored = conversation.in_force.settings.get("model", "") if conversation else ""
        name = stored if self.is_ignored(requested) else requested or stored
        model = self._named(name) if name else self.default
        if model and not model.config.is_embedding:
            return model
        source = "" if name == requested else " in the conversation's stored settings"
        problem = f"{name[:80]!r}{source} is {_NO_CHAT if model else 'not offered'}."
        raise InvalidRequest.about("model", f"{problem} {_choices(self.of_kind())}")

    def is_ignored(self, name: str) -> bool:
        """A server with one chat model ignores an unknown name in a request."""
        return len(self.of_kind()) == 1 and not self._named(name)

    def _named(self, name: str) -> Model | None:
        """Case does not matter, nor does the `:latest` that Ollama's clients add."""
        wanted = name.strip().casefold()
        by_name = {model.name.casefold(): model for model in self.offered}
        return by_name.get(wanted) or by_name.get(wanted.removesuffix(":latest"))


def _not_found(models: Iterable[Model]) -> NotFound:
    names = (model.name_with(each) for model in models for each in ("", *sorted(model.adapters)))
    listed = ", ".join(map(repr, names))
    return NotFound(f"There is no such model. Choose one of: {listed}.", field="model")


def _choices(models: list[Model]) -> str:
    names = ", ".join(repr(model.name) for model in models)
    return f"Choose one of: {names}." if models else _HOW_TO_ADD_EMBEDDINGS
