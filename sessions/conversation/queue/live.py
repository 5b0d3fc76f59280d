"""What a client polls to follow its API key's conversations.

The versions are read from the rows themselves, so they cover every writer, also another process.
"""

from sessions.conversation.queue.places import ConversationLocks
from sessions.records import ConversationId, Json
from sessions.store.store import Store


def live_state(store: Store, locks: ConversationLocks, owner: str, uuid: str, limit: int) -> Json:
    """The state of the `limit` newest conversations, and of the conversation `uuid`."""
    # Read the turns before the rows, so that a turn which is stored meanwhile is not missed.
    turns = _turns(locks, ConversationId(uuid, owner))
    replying = [
        each
        for each in locks.uuids_in_use(owner)
        if any(lock.progress for lock in locks.generating((owner, each)))
    ]
    list_version, conversation = store.versions(ConversationId(uuid, owner), limit)
    unstored = [t for t in turns if conversation and t["since"] in (None, conversation.updated)]
    return {
        "list": list_version,
        "replying": replying,
        "version": conversation.version if conversation else None,
        "turns": unstored,
    }


def _turns(locks: ConversationLocks, conversation_id: ConversationId) -> list[Json]:
    """Earliest first."""
    return [
        {"id": lock.id, "stopping": lock.cancellation.reason is not None, **lock.progress.as_json()}
        for lock in locks.generating(conversation_id.key)
        if lock.progress
    ]
