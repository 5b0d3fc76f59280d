"""Embedding the bots' passages and the queries, if an embedding model is offered."""

import logging
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress

from sessions.backends.base import file_stamps
from sessions.backends.embedding.base import Vectors, normalized
from sessions.engine.base import block
from sessions.engine.cancellation import Cancellation
from sessions.errors import Busy, ClientDisconnected, SessionsError
from sessions.hashing import digest
from sessions.model_files.source import present_model
from sessions.models.model import Model
from sessions.models.names import Models
from sessions.models.pool import Pool
from sessions.plumbing.periodic import Periodic
from sessions.records import Bot
from sessions.store.bots.vectors import Meaning
from sessions.store.message_rows import MAX_POSITION
from sessions.store.search.terms import clipped_query
from sessions.store.store import Store

log = logging.getLogger(__name__)

_BATCH = 32
_PUT_SECONDS = 5  # A PUT waits this long for its passages. The rest follow in the background.
_LOAD_SECONDS = (
    60  # Before that, it waits for the model, so that a first document is found at once.
)
_POLL_SECONDS = 1
_RETRY_SECONDS = 60  # Also how soon an import by another process, or a new model, is noticed.

Embed = Callable[[Sequence[str]], Vectors]


class Meanings(Periodic):
    """Without a vector, a passage or a query goes by its words. So no failure here fails a turn."""

    def __init__(self, store: Store, models: Models, pool: Pool) -> None:
        self._store, self._models, self._pool = store.bots, models, pool
        self._is_due = threading.Event()
        self._looked_at = -float(_RETRY_SECONDS)
        super().__init__("Embedding the bots' documents", _POLL_SECONDS)

    def of_query(self, bot: Bot, text: str, cancellation: Cancellation) -> Meaning | None:
        """The bot's name, by which it is addressed, says nothing about the topic."""
        model = self._model
        if not (model and self._store.embedded(bot, _key(model))):
            self._is_due.set()
            return None
        topic = clipped_query(text).strip()
        if topic.lstrip("@").casefold().startswith(bot.key):
            topic = topic.lstrip("@")[len(bot.name) :].lstrip(",: ") or topic
        with self._going_on_without(), self._embedding(model, bot.owner, cancellation) as embed:
            return Meaning(_key(model), embed([topic])[0])
        return None

    def embedded(self, bot: Bot) -> int:
        """How many of its passages are ranked by meaning too."""
        return self._store.embedded(bot, _key(model)) if (model := self._model) else 0

    def embed_new(self, bot: Bot) -> None:
        if model := self._model:
            with self._going_on_without(), suppress(ClientDisconnected):
                self._pool.load(model, _after(_LOAD_SECONDS))
                self._embed_missing(bot, _after(_PUT_SECONDS))
        self._is_due.set()

    def pause(self) -> float:
        return _POLL_SECONDS

    def work(self) -> None:
        if self._model and (
            self._is_due.is_set() or time.monotonic() > self._looked_at + _RETRY_SECONDS
        ):
            self._is_due.clear()
            self._looked_at = time.monotonic()
            for bot in self._store.all():
                self._embed_missing(bot, Cancellation(self.closed.is_set))

    @property
    def _model(self) -> Model | None:
        """That of --embedding-model, or else the first."""
        offered = self._models.of_kind(is_embedding=True)
        named = self._models.default.config.settings.embedding_model
        return min(offered, key=lambda model: model.config.settings.model != named, default=None)

    def _embed_missing(self, bot: Bot, cancellation: Cancellation) -> None:
        if not (bot.has_documents and (model := self._model)):
            return
        before = MAX_POSITION
        with self._going_on_without(), suppress(ClientDisconnected):
            while missing := self._store.not_embedded(bot, _key(model), _BATCH, before):
                positions, ids, texts = zip(*missing, strict=True)
                before = positions[-1]
                cancellation.raise_if_dropped()
                with self._embedding(model, bot.owner, cancellation) as embed:
                    vectors = embed(texts)
                self._store.add_vectors(bot, _key(model), ids, vectors)

    @contextmanager
    def _embedding(self, model: Model, owner: str, cancellation: Cancellation) -> Iterator[Embed]:
        with self._pool.lease(model) as lease:
            block(lease.wait(cancellation))
            engine = lease.embedding_engine
            embedder = engine.embedder

            def embed(texts: Sequence[str]) -> Vectors:
                inputs = [
                    embedder.frame.cut(embedder.tokenize(t), embedder.max_tokens) for t in texts
                ]
                return normalized(engine.embed(inputs, owner, cancellation.raise_if_dropped))

            yield embed

    @contextmanager
    def _going_on_without(self) -> Iterator[None]:
        try:
            yield
        except Busy:  # The model or the service is stopping.
            pass
        except SessionsError as error:
            log.warning("Documents are ranked by their words alone: %s", error)


def _after(seconds: float) -> Cancellation:
    deadline = time.monotonic() + seconds
    return Cancellation(lambda: time.monotonic() > deadline)


def _key(model: Model) -> str:
    """Only the vectors of one model's files compare."""
    source = model.config.settings.model
    path = model.path or present_model(source, weights=True)
    files = [each for each in (path, *path.glob("*")) if each.is_file()] if path else []
    return digest(source, file_stamps(files))[:16]
