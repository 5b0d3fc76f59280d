"""Decodes token ids of cl100k_base, the vocabulary of OpenAI's embedding models."""

from sessions.errors import Unsupported

SIZE = 100_256
"""The number of ordinary tokens. The special tokens above them stand for no text."""


def decode(tokens: list[int]) -> str:
    """A client may have cut a text inside a character, whose remains are dropped."""
    import tiktoken  # Few services ever need it.

    try:
        encoding = tiktoken.get_encoding("cl100k_base")
    except (OSError, ValueError):
        raise Unsupported(
            "The token ids are taken to be OpenAI's, and this server cannot get that vocabulary. "
            "Send texts (in LangChain, set check_embedding_ctx_length=False), or give the server "
            "a copy in TIKTOKEN_CACHE_DIR.",
            field="input",
        ) from None
    return encoding.decode(tokens, errors="ignore")
