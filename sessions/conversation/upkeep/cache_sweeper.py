"""Finding the KV caches that have text which the database no longer has.

A conversation's revision changes whenever it loses text, and each KV cache records the revision
that it was computed from. Comparing the two finds every removal, also after a crash or by another
process.
"""

import logging
import math
import threading
import time
from collections import defaultdict
from dataclasses import dataclass, replace

from sessions.conversation.upkeep.remaining import remaining_prompts
from sessions.engine.base import CacheOwner, Engine, Erasure, Prefix
from sessions.engine.kv_cache.files import CacheFiles
from sessions.errors import SessionsError, UnknownConversation
from sessions.models.names import Models
from sessions.params.sampling import DEFAULT_PARAMS, SamplingParams
from sessions.prompt.tools.syntax import ToolOptions
from sessions.records import ConversationId
from sessions.reply.generate import ReplyRunner
from sessions.store.store import Store

log = logging.getLogger(__name__)

SWEEP_SECONDS = 5.0
_SHUTDOWN_SECONDS = 2  # After this, a stop deletes outdated files instead of truncating them.
_PROMPT_SETTINGS = ("think", "template_vars", "max_length")

Caches = list[tuple[Engine | CacheFiles, ReplyRunner | None]]
"""What holds KV caches. With the runner of a loaded model, they can be truncated."""


@dataclass(frozen=True)
class _Watched:
    """A conversation that has a KV cache, and its latest turn in this run."""

    conversation_id: ConversationId
    params: SamplingParams
    tool_options: ToolOptions
    revision: str | None = None
    ended: threading.Event | None = None

    @property
    def is_running(self) -> bool:
        return self.ended is not None and not self.ended.is_set()


class CacheSweeper:
    """A background thread that has the engines erase the KV caches of outdated revisions."""

    def __init__(self, store: Store, models: Models) -> None:
        self._store = store
        self._models = models
        self._lock = threading.Lock()
        self._watched: dict[str, _Watched] = {}
        """By `CacheOwner.conversation`, which is a digest and so cannot be looked up in the database."""
        self._closed = threading.Event()
        self._truncate_until = math.inf
        self._thread = threading.Thread(target=self._run, name="cache-sweeper", daemon=True)
        self._thread.start()

    def watch(self, conversation_id: ConversationId) -> None:
        """Note that a conversation may get a KV cache, which spares a sweep the search for it."""
        watched = _Watched(conversation_id, DEFAULT_PARAMS, ToolOptions())
        with self._lock:
            self._watched.setdefault(_user(conversation_id), watched)

    def watch_turn(
        self,
        conversation_id: ConversationId,
        revision: str,
        ended: threading.Event,
        params: SamplingParams,
        tool_options: ToolOptions,
    ) -> None:
        """Until `ended`, `revision` counts as current, because the turn may be about to store it.

        The next turn is expected to have the same tools and template settings.
        """
        given = params.given()
        params = DEFAULT_PARAMS.replace(**{n: given[n] for n in _PROMPT_SETTINGS if n in given})
        watched = _Watched(conversation_id, params, ToolOptions(tools=tool_options.tools))
        with self._lock:
            self._watched[_user(conversation_id)] = replace(watched, revision=revision, ended=ended)

    def sweep(self, caches: Caches | None = None) -> None:
        # In this order, a turn whose KV cache is listed is either seen running, or has committed.
        listed = [(cache, runner, _by_user(cache)) for cache, runner in caches or self._caches()]
        cached = {user for _, _, by_user in listed for user in by_user}
        with self._lock:
            running = {user: w.revision for user, w in self._watched.items() if w.is_running}
            self._watched = {u: w for u, w in self._watched.items() if u in cached or u in running}
            unknown = cached - self._watched.keys()
        if unknown:
            for conversation_id in self._store.unchanged_since():
                if _user(conversation_id) in unknown:
                    self.watch(conversation_id)
        with self._lock:
            watched = {user: self._watched[user] for user in cached if user in self._watched}
        stored = self._store.revisions([each.conversation_id for each in watched.values()])
        current = dict(zip(watched, stored, strict=True))
        for cache, runner, by_user in listed:
            for user, revisions in by_user.items():
                if outdated := revisions - {current.get(user), running.get(user)}:
                    erasure = Erasure(user, outdated)
                    if runner and user in watched and time.monotonic() < self._truncate_until:
                        erasure = self._with_remaining_prompts(erasure, watched[user], runner)
                    cache.erase(erasure)

    def close(self) -> None:
        """Close the engines too, between two sweeps.

        The first can still truncate KV caches. The second sees what the engines saved last.
        """
        self._truncate_until = time.monotonic() + _SHUTDOWN_SECONDS
        self._closed.set()
        self._thread.join()
        caches = self._caches()
        self._try_sweep(caches)
        self._models.registry.close()
        self._try_sweep(caches)

    def _caches(self) -> Caches:
        loaded = self._models.engines()
        unloaded = self._models.files_of_unloaded(loaded)
        return [
            *((engine, model.runner) for model, engine in loaded),
            *((f, None) for f in unloaded),
        ]

    def _run(self) -> None:
        while not self._closed.is_set():
            self._try_sweep()
            self._closed.wait(SWEEP_SECONDS)

    def _try_sweep(self, caches: Caches | None = None) -> None:
        try:
            self.sweep(caches)
        except SessionsError:  # The database is locked or damaged, which the store reports.
            pass
        except Exception:
            log.exception("Erasing removed text from the KV cache failed, and will be tried again.")

    def _with_remaining_prompts(
        self, erasure: Erasure, watched: _Watched, runner: ReplyRunner
    ) -> Erasure:
        try:
            with self._store.history(watched.conversation_id) as history:
                params = runner.params.for_conversation(history.conversation, watched.params)
                chats = remaining_prompts(runner.prompts, history, params, watched.tool_options)
        except UnknownConversation:
            return erasure
        except Exception as error:  # Erase all the same. That costs only a prefill.
            log.warning("A KV cache is deleted instead of truncated (%s).", type(error).__name__)
            return erasure
        revision = history.conversation.revision
        return replace(
            erasure,
            cache_owner=CacheOwner(*watched.conversation_id.key),
            revision=revision,
            prompts=[
                Prefix(chat.prompt.tokens, "", checkpoints=chat.checkpoints, revision=revision)
                for chat in chats
            ],
        )


def _by_user(cache: Engine | CacheFiles) -> dict[str, set[str]]:
    revisions = defaultdict(set)
    for user, revision in cache.cached_revisions():
        revisions[user].add(revision)
    return revisions


def _user(conversation_id: ConversationId) -> str:
    return CacheOwner(*conversation_id.key).user
