"""Converting conversations and bots to and from SQL rows.

Column names and JSON keys are written out here because they are the database format. Renaming a
field of a record must not change them.
"""

import json
from collections.abc import Mapping, Sequence
from typing import Any

from sqlite_utils import Database

from sessions.errors import UnknownConversation
from sessions.records import (
    Affixes,
    Bot,
    Conversation,
    ConversationId,
    Format,
    Message,
    Window,
    timestamp,
)
from sessions.store.sqlite.faults import UnreadableRow
from sessions.summary import Part, Summary


def to_json(value: object) -> str | None:
    return None if value is None else json.dumps(value, ensure_ascii=False)


def from_json(text: str | None) -> Any:
    try:
        return json.loads(text) if text else None
    except ValueError:
        raise UnreadableRow("a row holds malformed JSON") from None


def affixes_json(affixes: Affixes | None) -> dict[str, object] | None:
    """The stored form of `affixes`, in the database and in an export."""
    if affixes is None:
        return None
    return {
        "prefix": affixes.prefix,
        "infix": affixes.infix,
        "suffix": affixes.suffix,
        "end": affixes.end,
        "system_prefix": affixes.system_prefix,
        "system_suffix": affixes.system_suffix,
        "system_in_user": affixes.system_in_user,
        "stop": affixes.stop,
    }


def _to_affixes(stored: Mapping[str, Any] | None) -> Affixes | None:
    if stored is None:
        return None
    return Affixes(
        prefix=stored["prefix"],
        infix=stored["infix"],
        suffix=stored["suffix"],
        end=stored["end"],
        system_prefix=stored["system_prefix"],
        system_suffix=stored["system_suffix"],
        system_in_user=stored["system_in_user"],
        stop=tuple(stored["stop"]),
    )


def summary_json(summary: Summary | None) -> dict[str, object] | None:
    """The stored form of `summary`, in the database and in an export."""
    if not summary:
        return None
    stored: dict[str, object] = {"text": summary.text, "end": summary.end}
    if summary != Summary.of_unknown_origin(summary.text, summary.end):
        stored["parts"] = [
            {"text": text, "source": [source.start, source.stop] if source else None}
            for text, source in summary.parts
        ]
    return stored


def _to_summary(stored: Mapping[str, Any] | None) -> Summary | None:
    if not stored:
        return None
    if "parts" not in stored:
        return Summary.of_unknown_origin(stored["text"], stored["end"])
    parts = (Part(p["text"], range(*p["source"]) if p["source"] else None) for p in stored["parts"])
    return Summary(tuple(parts), stored["end"])


def bot_definition(bot: Bot) -> dict[str, Any]:
    """The stored form of what PUT /bots/NAME sets, in the database and in an export."""
    kept = ("role", "content", "name", "tool_calls", "tool_call_id", "reasoning")
    return {
        "name": bot.name,
        "system": bot.system,
        "messages": [
            {k: v for k in kept if (v := getattr(m, k)) is not None} for m in bot.messages
        ],
        "format": {"template": bot.format.template, "affixes": affixes_json(bot.format.affixes)},
        "settings": bot.settings,
        "tools": bot.tools,
        "memory": bot.memory,
        "timezone": bot.timezone,
    }


def find_bot(db: Database, owner: str, name: str) -> Bot | None:
    row = db.execute(
        "SELECT definition, created, updated, revision, library,"
        " EXISTS (SELECT 1 FROM documents WHERE library = bots.library)"
        " FROM bots WHERE owner = ? AND key = ?",
        (owner, name.casefold()),
    ).fetchone()
    if not row:
        return None
    stored = from_json(row[0])
    return Bot(
        name=stored["name"],
        owner=owner,
        system=stored["system"],
        messages=[Message(**each) for each in stored["messages"]],
        format=Format(stored["format"]["template"], _to_affixes(stored["format"]["affixes"])),
        settings=stored["settings"],
        tools=stored["tools"],
        memory=stored["memory"],
        timezone=stored["timezone"],
        created=row[1],
        updated=row[2],
        revision=row[3],
        library=row[4],
        has_documents=bool(row[5]),
    )


def to_conversation(db: Database, row: Mapping[str, Any]) -> Conversation:
    bot = row["bot"] and (find_bot(db, row["owner"], row["bot"]) or Bot(name=row["bot"]))
    window = None
    if row["window_key"]:
        window = Window(start=row["window_start"], date=row["window_date"], key=row["window_key"])
    return Conversation(
        id=row["id"],
        uuid=row["uuid"],
        format=Format(row["template"], _to_affixes(from_json(row["affixes"]))),
        settings=from_json(row["settings"]),
        overflow=row["overflow"],
        tools=from_json(row["tools"]) or [],
        created=row["created"],
        updated=row["updated"],
        message_count=row["message_count"],
        window=window,
        memory=from_json(row["memory"]) or {},
        summary=_to_summary(from_json(row["summary"])),
        next_summary=_to_summary(from_json(row["next_summary"])),
        metadata=from_json(row["metadata"]) or {},
        revision=row["revision"],
        bot=bot,
        inherits_tools=row["tools"] is None,
        shared=bool(row["shared"]),
        timezone=row["timezone"] or "",
        turn_tools=from_json(row["turn_tools"]) or (),
    )


def settings_columns(conversation: Conversation) -> dict[str, object]:
    """The columns that PUT /prompt and PATCH /sessions/UUID set."""
    has_tools = conversation.tools or (conversation.bot and not conversation.inherits_tools)
    return {
        "uuid": conversation.uuid,
        "template": conversation.format.template,
        "affixes": to_json(affixes_json(conversation.format.affixes)),
        "settings": to_json(conversation.settings),
        "overflow": conversation.overflow,
        "tools": to_json(conversation.tools if has_tools else None),
        "memory": to_json(conversation.memory or None),
        "bot": conversation.bot and conversation.bot.key,
        "shared": conversation.shared,
        "timezone": conversation.timezone or None,
    }


def window_columns(window: Window | None) -> dict[str, object]:
    if window is None:
        return {"window_start": None, "window_date": None, "window_key": None}
    return {"window_start": window.start, "window_date": window.date, "window_key": window.key}


def summary_columns(summary: Summary | None, next_summary: Summary | None) -> dict[str, object]:
    return {
        "summary": to_json(summary_json(summary)),
        "next_summary": to_json(summary_json(next_summary)),
    }


def find_conversation(db: Database, conversation_id: ConversationId) -> Conversation | None:
    sql = "SELECT * FROM conversations WHERE owner = ? AND uuid = ?"
    rows = list(db.query(sql, conversation_id.key))
    return to_conversation(db, rows[0]) if rows else None


def require_conversation(db: Database, conversation_id: ConversationId) -> Conversation:
    if not (conversation := find_conversation(db, conversation_id)):
        raise UnknownConversation(conversation_id.uuid)
    return conversation


def insert_conversation(db: Database, owner: str, conversation: Conversation) -> int:
    """Insert a conversation without messages, and return its row id."""
    now = timestamp()
    row = {
        "owner": owner,
        "created": conversation.created or now,
        "updated": conversation.updated or now,
        "revision": conversation.revision,
        "metadata": to_json(conversation.metadata or None),
        "turn_tools": to_json(conversation.turn_tools or None),
        **settings_columns(conversation),
        **window_columns(conversation.window),
        **summary_columns(conversation.summary, conversation.next_summary),
    }
    return insert(db, "conversations", [row])


def update_conversation(db: Database, row_id: int, **columns: object) -> None:
    """Set `columns`, and set `updated` to the present time."""
    columns["updated"] = timestamp()
    assignments = ", ".join(f"{name} = ?" for name in columns)
    db.execute(f"UPDATE conversations SET {assignments} WHERE id = ?", (*columns.values(), row_id))


def highest_id(db: Database, table: str) -> int:
    """The highest id that `table` has ever assigned, including those of deleted rows."""
    sql = "SELECT coalesce(max(seq), 0) FROM sqlite_sequence WHERE name = ?"
    return int(db.execute(sql, (table,)).fetchone()[0])


def insert(db: Database, table: str, rows: Sequence[Mapping[str, object]]) -> int:
    """Insert `rows`, and return the id of the last.

    This is plain SQL because the table methods of sqlite-utils read the schema on every call.
    """
    columns = list(rows[0])
    row_placeholders = "({})".format(", ".join("?" for _ in columns))
    placeholders = ", ".join([row_placeholders] * len(rows))
    sql = f"INSERT INTO {table} ({', '.join(columns)}) VALUES {placeholders}"
    values = [value for row in rows for value in row.values()]
    return int(db.execute(sql, values).lastrowid or 0)
