"""/v1/embeddings."""

import base64
from collections.abc import Iterator
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field, PlainValidator

from sessions.backends.embedding.base import Vectors, normalized
from sessions.caller import Caller
from sessions.engine.base import block, stopping
from sessions.errors import InvalidRequest
from sessions.models.model import Model
from sessions.params.validation import Fields, Integer, check_count, fold_case
from sessions.service import Service
from sessions.web.api.openai.embedding_inputs import MAX_INPUTS, InputReader
from sessions.web.http.json_writer import LazyList
from sessions.web.http.routing import Route
from sessions.web.http.streaming import json_chunks

Inputs = list[str] | list[list[int]]


def _as_inputs(value: Any) -> Inputs:
    if value == []:
        raise ValueError("should not be an empty list")
    is_single = not isinstance(value, list) or type(value[0]) is int
    entries: list[Any] = check_count([value] if is_single else value, MAX_INPUTS)
    kinds = set(map(type, entries))
    if kinds == {str} or (kinds == {list} and all({*map(type, ids)} <= {int} for ids in entries)):
        return entries
    raise ValueError("should be a text, a list of token ids, or a list of either kind")


class EmbeddingBody(Fields):
    """The body of /v1/embeddings."""

    input: Annotated[
        Inputs, PlainValidator(_as_inputs, json_schema_input_type=str | list[int] | Inputs)
    ]
    model: str = ""
    encoding_format: Annotated[Literal["float", "base64"], BeforeValidator(fold_case)] = "float"
    dimensions: Annotated[Integer, Field(ge=1)] | None = None
    truncate: bool = Field(False, description="Cut an input that is too long for the model.")


class EmbeddingRoutes:
    """The route for embedding models."""

    def __init__(self, service: Service) -> None:
        self._service = service
        self.routes = [Route("POST", "/v1/embeddings", self.embed)]

    def embed(self, body: EmbeddingBody, caller: Caller) -> Iterator[bytes]:
        """OpenAI: embed texts or token ids."""
        model = self._service.models.choose(body.model, is_embedding=True).model
        vectors, tokens = embed(self._service, model, body, caller)
        write = _as_base64 if body.encoding_format == "base64" else _as_floats

        def entry(index: int) -> dict[str, object]:
            return {"object": "embedding", "index": index, "embedding": write(vectors[index])}

        return json_chunks(
            {
                "object": "list",
                "data": LazyList(range(len(vectors)), entry),
                "model": model.name,
                "usage": {"prompt_tokens": tokens, "total_tokens": tokens},
            }
        )


def embed(
    service: Service, model: Model, body: EmbeddingBody, caller: Caller
) -> tuple[Vectors, int]:
    """The vectors and the number of tokens. The model stays loaded only during this call."""
    for index, each in enumerate(body.input):
        if not each:
            raise InvalidRequest.about(f"input[{index}]", "is empty.")
    cancellation, shutdown = caller.cancellation(), service.pool.shutdown

    def raise_if_dropped() -> None:
        cancellation.raise_if_dropped()
        if shutdown.is_overdue:
            raise stopping()

    if shutdown.has_begun:
        raise stopping()
    with service.pool.lease(model) as lease:
        block(lease.wait(cancellation))
        engine = lease.embedding_engine
        embedder = engine.embedder
        if (body.dimensions or 0) > embedder.dimensions:
            problem = f"should be at most {embedder.dimensions}, the size of the model's own."
            raise InvalidRequest.about("dimensions", problem)
        reader = InputReader(embedder, raise_if_dropped, body.truncate)
        if isinstance(body.input[0], str):
            tokens = reader.from_texts(body.input)
        else:
            is_offered = bool(service.models.find(body.model))
            tokens = reader.from_token_ids(body.input, body.model, is_offered=is_offered)
        vectors = engine.embed(tokens, caller.owner, raise_if_dropped)
    if body.dimensions and body.dimensions < vectors.shape[1]:
        vectors = normalized(vectors[:, : body.dimensions])
    return vectors, sum(map(len, tokens))


def _as_floats(vector: Vectors) -> object:
    return vector.tolist()


def _as_base64(vector: Vectors) -> object:
    return base64.b64encode(vector.astype("<f4").tobytes()).decode()
