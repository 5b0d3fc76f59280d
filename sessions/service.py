"""Building the service's parts from the settings."""

from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial

from sessions.backends.base import Backend
from sessions.backends.loader import load_backend
from sessions.config.settings import Settings
from sessions.conversation.bots.answering import Answering
from sessions.conversation.bots.bots import Bots
from sessions.conversation.bots.meanings import Meanings
from sessions.conversation.conversations import Conversations
from sessions.conversation.open_contexts import OpenContexts
from sessions.conversation.queue.places import Queue
from sessions.conversation.queue.stopping import Stopper
from sessions.conversation.responses.chains import Responses
from sessions.conversation.speaker_erasure import SpeakerErasure
from sessions.conversation.stateless import Stateless
from sessions.conversation.turns import Turns
from sessions.conversation.upkeep.cache_sweeper import CacheSweeper
from sessions.conversation.upkeep.expiry import Expiry
from sessions.conversation.upkeep.idle_work import IdleWork
from sessions.engine.kv_cache import disk_space
from sessions.engine.thread import EngineThread
from sessions.errors import DatabaseDamaged, InvalidRequest, StartError
from sessions.models.kv_caches import KvCaches
from sessions.models.loader import Loader
from sessions.models.model import Model
from sessions.models.names import Models
from sessions.models.pool import Pool
from sessions.models.reload import checked_configs, offer_further
from sessions.models.watcher import ModelWatcher
from sessions.params.memory import Memory, MemoryFields
from sessions.prompt.affix_template import Templates
from sessions.store.store import Store


@dataclass(frozen=True)
class Service:
    """The parts that the routes use, for the models and one database."""

    settings: Settings
    templates: Templates
    memory: Memory
    """The server's defaults."""
    store: Store
    queue: Queue
    thread: EngineThread
    pool: Pool
    models: Models
    watcher: ModelWatcher
    sweeper: CacheSweeper
    idle_work: IdleWork
    stopper: Stopper
    turns: Turns
    stateless: Stateless
    responses: Responses
    conversations: Conversations
    speaker_erasure: SpeakerErasure
    bots: Bots
    answering: Answering
    _parts: ExitStack

    def close(self) -> None:
        self._parts.close()


def build_service(
    settings: Settings, load: Callable[[Settings], Backend] = load_backend
) -> Service:
    """Returns once the default model can generate."""
    with ExitStack() as undo:
        try:
            return _build(settings, load, undo)
        except InvalidRequest as error:
            raise StartError(f"In the settings: {error}") from None
        except DatabaseDamaged as error:
            raise StartError(str(error)) from None


def _build(settings: Settings, load: Callable[[Settings], Backend], undo: ExitStack) -> Service:
    """Quick checks come first, to fail early. `undo` closes the parts in reverse order."""
    templates = Templates(settings.template_dir)
    templates.get(settings.template)
    default, *further = checked_configs(settings, templates)
    memory = Memory().overridden_by(MemoryFields.parse(settings.memory, settings).given())
    store = _open_store(settings)
    undo.callback(store.close)
    queue = Queue(
        max_waiting_per_line=settings.max_waiting_per_conversation,
        max_requests=settings.slots + settings.max_waiting,
    )

    thread = EngineThread()
    undo.callback(thread.close)
    pool = Pool(Loader(load, thread, templates, store.picture), settings.max_loaded)
    kv_caches = KvCaches(pool, settings.kv_cache_folder)
    models = Models(Model(default, settings.kv_cache_folder, is_default=True))
    meanings = Meanings(store, models, pool)
    undo.callback(meanings.close)
    answering = Answering(store, models, meanings, memory)
    stateless = Stateless(queue, pool, answering, settings.stateless_time)
    sweeper = CacheSweeper(store, queue, kv_caches, stateless)
    undo.callback(sweeper.try_to_work)  # For what the engines save as they close.
    undo.callback(pool.close)
    undo.callback(sweeper.try_to_work)  # Else an outdated file would pass for a slot's saved copy.
    undo.callback(sweeper.close)
    undo.callback(meanings.closed.set)  # Or it would load its model while the pool closes.
    pool.add(models.default)
    offer_further(models, pool, further)
    kv_caches.leave_former_folder(settings.data_folder / "kv-cache-folder")
    kv_caches.tidy()
    watcher = ModelWatcher(models, pool, settings, templates)
    undo.callback(watcher.close)

    contexts, stopper = OpenContexts(), Stopper(store, queue)
    idle_work = IdleWork(store, queue, models, pool, memory, contexts, settings)
    undo.callback(idle_work.close)
    conversations = Conversations(
        store, queue, models, pool, kv_caches, templates, memory, idle_work
    )
    if settings.expiry:
        undo.callback(Expiry(conversations, settings.expiry).close)
    return Service(
        settings,
        templates,
        memory,
        store,
        queue,
        thread,
        pool,
        models,
        watcher,
        sweeper,
        idle_work,
        stopper,
        Turns(store, queue, stopper, models, pool, memory, contexts, idle_work, meanings),
        stateless,
        Responses(store, queue, pool, kv_caches, stateless, answering),
        conversations,
        SpeakerErasure(store, queue, idle_work),
        Bots(store, conversations, meanings, settings.slots),
        answering,
        undo.pop_all(),
    )


def _open_store(settings: Settings) -> Store:
    """On a full disk, the store deletes KV cache files, also other services' in this folder."""
    kv_caches = settings.kv_cache_folder.parent
    disk_space.restore_reserve(kv_caches)
    return Store(
        settings.data_folder, partial(disk_space.give_way, kv_caches, settings.data_folder)
    )
