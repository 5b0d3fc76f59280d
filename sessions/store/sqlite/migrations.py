"""The database schema, as migrations. Only append: never change or rename a released one."""

import json

from sqlite_utils import Database, Migrations

from sessions.store.search.words import other_words_of, words_of

migrations = Migrations("sessions")


@migrations()
def m001_conversations(db: Database) -> None:
    db.executescript(
        """
        CREATE TABLE conversations (
            id INTEGER PRIMARY KEY AUTOINCREMENT,
            owner TEXT NOT NULL,
            uuid TEXT NOT NULL,
            template TEXT NOT NULL,
            affixes TEXT,
            settings TEXT NOT NULL,
            overflow TEXT NOT NULL,
            tools TEXT,
            created TEXT NOT NULL,
            updated TEXT NOT NULL,
            message_count INTEGER NOT NULL DEFAULT 0,
            window_start INTEGER,
            window_date TEXT,
            window_key TEXT,
            UNIQUE (owner, uuid)
        );
        CREATE INDEX conversations_by_use ON conversations (owner, updated);

        CREATE TABLE messages (
            id INTEGER PRIMARY KEY AUTOINCREMENT,
            conversation_id INTEGER NOT NULL REFERENCES conversations (id) ON DELETE CASCADE,
            position INTEGER NOT NULL,
            role TEXT NOT NULL,
            content TEXT NOT NULL,
            name TEXT,
            metadata TEXT,
            tool_calls TEXT,
            tool_call_id TEXT,
            reasoning TEXT,
            query_id INTEGER,
            stats TEXT,
            created TEXT NOT NULL,
            UNIQUE (conversation_id, position)
        );

        CREATE TRIGGER count_added_message AFTER INSERT ON messages BEGIN
            UPDATE conversations SET message_count = message_count + 1
            WHERE id = new.conversation_id;
        END;
        CREATE TRIGGER count_removed_message AFTER DELETE ON messages BEGIN
            UPDATE conversations SET message_count = message_count - 1
            WHERE id = old.conversation_id;
        END;
        """
    )


@migrations()
def m002_receipts(db: Database) -> None:
    db.executescript(
        """
        CREATE TABLE receipts (
            owner TEXT NOT NULL,
            key TEXT NOT NULL,
            uuid TEXT NOT NULL,
            request TEXT NOT NULL,
            answer TEXT NOT NULL,
            created TEXT NOT NULL,
            PRIMARY KEY (owner, key)
        );
        CREATE INDEX receipts_by_conversation ON receipts (owner, uuid);
        CREATE INDEX receipts_by_age ON receipts (created);
        """
    )


@migrations()
def m003_search(db: Database) -> None:
    db.executescript(
        """
        CREATE VIRTUAL TABLE search USING fts5 (
            content, content = messages, content_rowid = id, columnsize = 0,
            tokenize = 'unicode61 remove_diacritics 2'
        );
        INSERT INTO search (search) VALUES ('rebuild');

        CREATE TRIGGER index_added_message AFTER INSERT ON messages BEGIN
            INSERT INTO search (rowid, content) VALUES (new.id, new.content);
        END;
        CREATE TRIGGER index_removed_message AFTER DELETE ON messages BEGIN
            INSERT INTO search (search, rowid, content) VALUES ('delete', old.id, old.content);
        END;
        CREATE TRIGGER index_edited_message AFTER UPDATE OF content ON messages BEGIN
            INSERT INTO search (search, rowid, content) VALUES ('delete', old.id, old.content);
            INSERT INTO search (rowid, content) VALUES (new.id, new.content);
        END;
        """
    )


@migrations()
def m004_responses(db: Database) -> None:
    db.executescript(
        """
        ALTER TABLE messages ADD COLUMN response TEXT;
        CREATE INDEX messages_by_response ON messages (json_extract(response, '$.id'))
        WHERE response IS NOT NULL;
        """
    )


@migrations()
def m005_erasure(db: Database) -> None:
    # FTS5 keeps the words of deleted messages until it rewrites the whole index. Its option
    # `secure-delete` needs SQLite 3.42, and Debian 12 and Ubuntu 22.04 have older versions.
    db.conn.create_function("words_of", 1, words_of)
    db.executescript(
        f"""
        DROP TRIGGER index_added_message;
        DROP TRIGGER index_removed_message;
        DROP TRIGGER index_edited_message;
        DROP TABLE search;

        CREATE TABLE words (message_id INTEGER PRIMARY KEY, words TEXT NOT NULL);
        INSERT INTO words SELECT id, words_of(content) FROM messages;
        CREATE TRIGGER drop_removed_words AFTER DELETE ON messages BEGIN
            DELETE FROM words WHERE message_id = old.id;
        END;

        ALTER TABLE receipts ADD COLUMN first_id INTEGER;
        ALTER TABLE receipts ADD COLUMN last_id INTEGER;
        UPDATE receipts SET first_id = 0, last_id = {2**63 - 1}
        WHERE answer GLOB '{{"finished":*' OR answer GLOB '{{"messages":*'
            OR answer GLOB '{{"role":*';
        DROP INDEX receipts_by_conversation;
        CREATE INDEX receipts_by_message ON receipts (owner, uuid, last_id, first_id);
        CREATE INDEX receipts_from_format_4 ON receipts (first_id) WHERE first_id = 0;

        ALTER TABLE conversations ADD COLUMN revision TEXT NOT NULL DEFAULT '';
        UPDATE conversations SET revision = hex(randomblob(8));
        DROP TRIGGER count_removed_message;
        CREATE TRIGGER count_and_revise_for_removed_message AFTER DELETE ON messages BEGIN
            UPDATE conversations
            SET message_count = message_count - 1, revision = hex(randomblob(8))
            WHERE id = old.conversation_id;
        END;
        CREATE TRIGGER revise_for_edited_message AFTER UPDATE ON messages
        WHEN instr(new.content, old.content) = 0
            OR instr(coalesce(new.reasoning, ''), old.reasoning) = 0
            OR instr(coalesce(new.name, ''), old.name) = 0
            OR instr(coalesce(new.tool_calls, ''), old.tool_calls) = 0
            OR instr(coalesce(new.response, ''), old.response) = 0
        BEGIN
            UPDATE conversations SET revision = hex(randomblob(8)) WHERE id = old.conversation_id;
        END;
        CREATE TRIGGER revise_for_new_settings AFTER UPDATE OF tools, affixes, settings
        ON conversations
        WHEN new.tools IS NOT old.tools OR new.affixes IS NOT old.affixes
            OR json_extract(new.settings, '$.template_vars')
                IS NOT json_extract(old.settings, '$.template_vars')
        BEGIN
            UPDATE conversations SET revision = hex(randomblob(8)) WHERE id = old.id;
        END;
        """
    )


@migrations()
def m006_memory(db: Database) -> None:
    db.conn.create_function("other_words_of", 2, _other_words)
    db.executescript(
        """
        ALTER TABLE messages ADD COLUMN pinned INTEGER NOT NULL DEFAULT 0;
        ALTER TABLE messages ADD COLUMN provenance TEXT;
        CREATE INDEX pinned_messages ON messages (conversation_id, position) WHERE pinned;
        CREATE INDEX messages_by_speaker ON messages (conversation_id, name, position)
        WHERE name IS NOT NULL;

        ALTER TABLE conversations ADD COLUMN memory TEXT;
        ALTER TABLE conversations ADD COLUMN summary TEXT;
        ALTER TABLE conversations ADD COLUMN next_summary TEXT;
        ALTER TABLE conversations ADD COLUMN metadata TEXT;

        ALTER TABLE words ADD COLUMN others TEXT NOT NULL DEFAULT '';
        UPDATE words SET others = other_words_of(name, iif(json_valid(tool_calls), tool_calls, ''))
        FROM messages WHERE id = message_id AND (name NOT NULL OR tool_calls NOT NULL);
        """
    )
    # The blocks of a conversation never overlap, so only the first that ends after a position
    # can cover it.
    drop_block = """
        DELETE FROM recall_blocks WHERE start_position <= {row}.position AND id = (
            SELECT id FROM recall_blocks
            WHERE conversation_id = {row}.conversation_id AND end_position > {row}.position
            ORDER BY end_position LIMIT 1
        );
    """
    db.executescript(
        f"""
        CREATE TABLE recall_blocks (
            id INTEGER PRIMARY KEY,
            conversation_id INTEGER NOT NULL REFERENCES conversations (id) ON DELETE CASCADE,
            start_position INTEGER NOT NULL,
            end_position INTEGER NOT NULL,
            analyser INTEGER NOT NULL,
            messages BLOB NOT NULL,
            hashes BLOB NOT NULL,
            offsets BLOB NOT NULL,
            postings BLOB NOT NULL
        );
        CREATE INDEX recall_blocks_by_position
        ON recall_blocks (conversation_id, end_position, start_position, analyser);

        CREATE TRIGGER drop_block_of_added_message AFTER INSERT ON messages BEGIN
            {drop_block.format(row="new")}
        END;
        CREATE TRIGGER drop_block_of_removed_message AFTER DELETE ON messages BEGIN
            {drop_block.format(row="old")}
        END;
        CREATE TRIGGER drop_block_of_edited_message
        AFTER UPDATE OF content, name, created, position ON messages BEGIN
            {drop_block.format(row="old")}
            {drop_block.format(row="new")}
        END;
        """
    )


@migrations()
def m007_folding(db: Database) -> None:
    # Older formats dropped the vowels of Indic scripts from `words`. Only ASCII folds as it did.
    db.conn.create_function("words_of", 1, words_of)
    db.conn.create_function("other_words_of", 2, _other_words)
    db.executescript(
        """
        UPDATE words SET words = words_of(content) FROM messages
        WHERE id = message_id AND length(content) != length(CAST(content AS BLOB));
        UPDATE words SET others = other_words_of(name, iif(json_valid(tool_calls), tool_calls, ''))
        FROM messages WHERE id = message_id AND others != '';

        -- The stored responses of format 4 do not say which messages they quote.
        UPDATE receipts SET answer = '', first_id = NULL, last_id = NULL WHERE first_id = 0;
        DROP INDEX receipts_from_format_4;

        CREATE INDEX conversations_by_revision ON conversations (revision);

        -- Format 4 left the old text of an edited reply in its stored response.
        UPDATE messages SET response = json_set(response, '$.body.output', json('[]'))
        WHERE json_valid(response) AND EXISTS (
            SELECT 1 FROM json_tree(response, '$.body.output') WHERE key = 'text'
            AND instr(content, atom) = 0 AND instr(ifnull(reasoning, ''), atom) = 0
        );
        """
    )


@migrations()
def m008_bots(db: Database) -> None:
    db.executescript(
        """
        CREATE TABLE bots (
            owner TEXT NOT NULL,
            key TEXT NOT NULL,
            definition TEXT NOT NULL,
            created TEXT NOT NULL,
            updated TEXT NOT NULL,
            revision TEXT NOT NULL,
            library INTEGER NOT NULL,
            PRIMARY KEY (owner, key)
        );
        CREATE TABLE documents (
            library INTEGER NOT NULL REFERENCES conversations (id) ON DELETE CASCADE,
            title TEXT NOT NULL,
            start_position INTEGER NOT NULL,
            end_position INTEGER NOT NULL,
            characters INTEGER NOT NULL,
            updated TEXT NOT NULL,
            text TEXT NOT NULL,
            PRIMARY KEY (library, title)
        );
        CREATE TABLE vectors (
            library INTEGER NOT NULL REFERENCES conversations (id) ON DELETE CASCADE,
            model TEXT NOT NULL,
            passage TEXT NOT NULL,
            vector BLOB NOT NULL,
            PRIMARY KEY (library, model, passage)
        );

        ALTER TABLE conversations ADD COLUMN bot TEXT;
        ALTER TABLE conversations ADD COLUMN shared INTEGER NOT NULL DEFAULT 0;
        ALTER TABLE conversations ADD COLUMN timezone TEXT;
        ALTER TABLE conversations ADD COLUMN turn_tools TEXT;
        CREATE INDEX rooms_by_bot ON conversations (owner, bot, updated) WHERE bot IS NOT NULL;
        CREATE TRIGGER revise_for_new_turn_tools AFTER UPDATE OF turn_tools ON conversations
        WHEN old.turn_tools NOT NULL AND new.turn_tools IS NOT old.turn_tools
        BEGIN
            UPDATE conversations SET revision = hex(randomblob(8)) WHERE id = old.id;
        END;

        ALTER TABLE messages ADD COLUMN speaker TEXT;
        CREATE INDEX messages_by_speaker_id ON messages (conversation_id, speaker, position)
        WHERE speaker IS NOT NULL;
        CREATE INDEX lines_of_speaker ON messages (speaker) WHERE speaker IS NOT NULL;
        CREATE INDEX replies_that_quote_rooms ON messages (conversation_id, position)
        WHERE instr(provenance, '"recalled_elsewhere"');
        """
    )


@migrations()
def m009_pictures(db: Database) -> None:
    db.executescript(
        """
        CREATE TABLE pictures (
            id INTEGER PRIMARY KEY,
            owner TEXT NOT NULL,
            hash TEXT NOT NULL,
            type TEXT NOT NULL,
            width INTEGER NOT NULL,
            height INTEGER NOT NULL,
            data BLOB NOT NULL,
            UNIQUE (owner, hash)
        );
        CREATE TABLE picture_uses (
            picture_id INTEGER NOT NULL,
            message_id INTEGER NOT NULL,
            PRIMARY KEY (picture_id, message_id)
        ) WITHOUT ROWID;
        CREATE INDEX picture_uses_by_message ON picture_uses (message_id);

        ALTER TABLE messages ADD COLUMN images TEXT;
        CREATE TRIGGER release_pictures AFTER DELETE ON messages WHEN old.images NOT NULL
        BEGIN
            DELETE FROM picture_uses WHERE message_id = old.id;
        END;
        CREATE TRIGGER erase_unused_picture AFTER DELETE ON picture_uses
        WHEN NOT EXISTS (SELECT 1 FROM picture_uses WHERE picture_id = old.picture_id)
        BEGIN
            DELETE FROM pictures WHERE id = old.picture_id;
        END;
        """
    )


def _other_words(name: str | None, tool_calls: str | None) -> str:
    return other_words_of(name, json.loads(tool_calls or "[]"))


def is_from_newer_release(db: Database) -> bool:
    known = {step.name for step in migrations.pending(Database(memory=True))}
    return any(step.name not in known for step in migrations.applied(db))


def migrate(db: Database) -> None:
    if 0 < len(migrations.applied(db)) < 5:
        db.vacuum()  # Drops the text that releases before format 5 left in free space.
    migrations.apply(db)
