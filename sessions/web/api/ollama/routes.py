"""The routes of Ollama's API that run a model."""

import time
from collections.abc import Iterator
from typing import Annotated

import numpy as np
from pydantic import Field

from sessions.caller import Caller
from sessions.models.names import Choice
from sessions.records import Json
from sessions.service import Service
from sessions.web.api.ollama.bodies import ChatBody, GenerateBody, ModelBody
from sessions.web.api.ollama.formatters import (
    ChatFormatter,
    GenerateFormatter,
    OllamaFormatter,
    nanoseconds,
)
from sessions.web.api.openai.defaults import api_defaults
from sessions.web.api.openai.embeddings import EmbeddingBody, embed
from sessions.web.http.json_writer import LazyList
from sessions.web.http.routing import Route
from sessions.web.http.streaming import json_chunks, json_reply, send_reply


class EmbedBody(ModelBody):
    """The body of /api/embed."""

    input: str | Annotated[list[str], Field(fail_fast=True)] = ""
    truncate: bool = True
    dimensions: int | None = None


class OneTextBody(ModelBody):
    """The body of /api/embeddings."""

    prompt: str = Field("", description="The text to embed.")


class OllamaRoutes:
    def __init__(self, service: Service) -> None:
        self._service, self._pool = service, service.pool
        self._defaults = api_defaults(service.settings)
        self.routes = [
            Route("POST", "/api/chat", self.chat),
            Route("POST", "/api/generate", self.generate),
            Route("POST", "/api/embed", self.embed),
            Route("POST", "/api/embeddings", self.embed_one),
        ]

    def chat(self, body: ChatBody, caller: Caller) -> Iterator[bytes]:
        """Ollama: reply to messages without storing them."""
        choice = self._service.answering.choose(body.model, caller.owner)
        return self._reply(choice, body, ChatFormatter(body.model or choice.model.name), caller)

    def generate(self, body: GenerateBody, caller: Caller) -> Iterator[bytes]:
        """Ollama: reply to a prompt."""
        choice = self._service.answering.choose(body.model, caller.owner)
        formatter = GenerateFormatter(body.model or choice.model.name, body)
        return self._reply(choice, body, formatter, caller)

    def embed(self, body: EmbedBody, caller: Caller) -> Iterator[bytes]:
        """Ollama: embed texts."""
        return json_chunks(self._embedded(body, caller))

    def embed_one(self, body: OneTextBody, caller: Caller) -> bytes:
        """Ollama: embed one text."""
        several = EmbedBody(input=body.prompt).model_copy(
            update=body.model_dump(exclude={"prompt"})
        )
        vectors = self._embedded(several, caller)["embeddings"].items
        return json_reply({"embedding": vectors[0].tolist() if len(vectors) else []})

    def _reply(
        self,
        choice: Choice,
        body: ChatBody | GenerateBody,
        formatter: OllamaFormatter,
        caller: Caller,
    ) -> Iterator[bytes]:
        if body.only_loads:
            unloads = body.keep_alive == 0
            (self._pool.unload if unloads else self._pool.load)(choice.model, caller.cancellation())
            self._pool.keep_alive(choice.model, body.keep_alive)
            return json_chunks(formatter.without_reply("unload" if unloads else "load"))

        def sent() -> Iterator[bytes]:
            events = self._service.stateless.reply(choice, body, self._defaults, caller)
            try:
                yield from send_reply(events, formatter, stream=body.stream)
            finally:
                self._pool.keep_alive(choice.model, body.keep_alive)

        return sent()

    def _embedded(self, body: EmbedBody, caller: Caller) -> Json:
        began = time.perf_counter()
        model = self._service.models.choose(body.model, is_embedding=True).model
        vectors, tokens = np.empty((0, 0), np.float32), 0
        if body.input:
            fields = body.model_dump(include={"input", "truncate", "dimensions"})
            request = EmbeddingBody.parse(fields, self._service.settings)
            vectors, tokens = embed(self._service, model, request, caller)
        self._pool.keep_alive(model, body.keep_alive)
        return {
            "model": body.model or model.name,
            "embeddings": LazyList(list(vectors), np.ndarray.tolist),
            "total_duration": nanoseconds(time.perf_counter() - began),
            "load_duration": 0,
            "prompt_eval_count": tokens,
        }
