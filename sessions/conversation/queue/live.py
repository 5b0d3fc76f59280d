"""What a client polls to follow its API key's conversations.

The versions are read from the rows themselves, so they cover every writer, also another process.
"""

from sessions.conversation.queue.places import Queue
from sessions.records import ConversationId, Json
from sessions.store.store import Store


def live_state(store: Store, queue: Queue, followed: ConversationId, limit: int) -> Json:
    """The state of the conversation `followed`, and of its owner's `limit` newest."""
    # Read the turns before the rows, so that a turn which is stored meanwhile is not missed.
    turns = [
        {"id": each.id, "stopping": each.cancellation.reason is not None, **each.progress.as_json()}
        for each in queue.generating(followed)
        if each.progress
    ]
    replying = [
        each.uuid
        for each in queue.in_use(followed.owner)
        if any(place.progress for place in queue.generating(each))
    ]
    list_version, conversation = store.versions(followed, limit)
    unstored = [t for t in turns if conversation and t["since"] in (None, conversation.updated)]
    return {
        "list": list_version,
        "replying": replying,
        "version": conversation.version if conversation else None,
        "turns": unstored,
    }
