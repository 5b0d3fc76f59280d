"""/v1/embeddings."""

import base64
from collections.abc import Iterator
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field, PlainValidator

from sessions.backends.embedding.base import Vectors, normalized
from sessions.conversation.queue.places import disconnect_guard
from sessions.engine.base import stopping
from sessions.engine.embedding import EmbeddingEngine
from sessions.errors import InvalidRequest, NotFound
from sessions.models.model import Model
from sessions.params.validation import Fields, Integer, check_count, fold_case
from sessions.service import Service
from sessions.web.api.openai import embedding_inputs
from sessions.web.http.context import current_request
from sessions.web.http.json_writer import LazyList
from sessions.web.http.routing import Route
from sessions.web.http.streaming import disconnect_check, json_chunks

Inputs = list[str] | list[list[int]]

_HOW_TO_CONFIGURE = (
    "Start the server with --embedding-model sentence-transformers/all-MiniLM-L6-v2, "
    "or add a [models.NAME] table with `embedding = true` to its configuration."
)


def _as_inputs(value: Any) -> Inputs:
    if value == []:
        raise ValueError("should not be an empty list")
    is_single = not isinstance(value, list) or type(value[0]) is int
    entries: list[Any] = check_count([value] if is_single else value, embedding_inputs.MAX_INPUTS)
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


class EmbeddingRoutes:
    """The route for embedding models."""

    def __init__(self, service: Service) -> None:
        self._models = service.models
        self.routes = [Route("POST", "/v1/embeddings", self.embed)]

    def embed(self, body: EmbeddingBody) -> Iterator[bytes]:
        """OpenAI: embed texts or token ids."""
        named = self._models.find(body.model)
        model = self._choose(named)
        for index, each in enumerate(body.input):
            if not each:
                raise InvalidRequest.about(f"input[{index}]", "is empty.")
        vectors, tokens = self._compute(model, body, is_named=named is not None)
        if body.dimensions and body.dimensions < vectors.shape[1]:
            vectors = normalized(vectors[:, : body.dimensions])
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

    def _choose(self, named: Model | None) -> Model:
        """Clients name OpenAI's models by default, so an unknown name gets the first of ours."""
        offered = [model for model in self._models.offered if model.config.is_embedding]
        if named and not named.config.is_embedding:
            names = ", ".join(repr(model.name) for model in offered)
            advice = f"Choose one of: {names}." if offered else _HOW_TO_CONFIGURE
            problem = f"{named.name!r} is a chat model, which gives no embeddings. {advice}"
            raise InvalidRequest.about("model", problem)
        if not offered:
            raise NotFound(f"No embedding model is configured. {_HOW_TO_CONFIGURE}", field="model")
        return named or offered[0]

    def _compute(self, model: Model, body: EmbeddingBody, *, is_named: bool) -> tuple[Vectors, int]:
        """The vectors and the number of tokens. The model stays loaded only during this call."""
        registry = self._models.registry
        raise_if_disconnected = disconnect_guard(disconnect_check())

        def raise_if_dropped() -> None:
            raise_if_disconnected()
            if registry.has_ended:
                raise stopping()

        if not registry.accepting:
            raise stopping()
        with model.lease() as lease:
            for _heartbeat in lease.wait(raise_if_dropped):
                pass
            engine = lease.engine
            if not isinstance(engine, EmbeddingEngine):  # A reload has made it a chat model.
                raise InvalidRequest.about("model", "is no longer an embedding model.")
            embedder = engine.embedder
            if (body.dimensions or 0) > embedder.dimensions:
                problem = f"should be at most {embedder.dimensions}, the size of the model's own."
                raise InvalidRequest.about("dimensions", problem)
            if isinstance(body.input[0], str):
                tokens = embedding_inputs.from_texts(embedder, body.input, raise_if_dropped)
            else:
                tokens = embedding_inputs.from_token_ids(
                    embedder,
                    body.input,
                    raise_if_dropped,
                    requested_name=body.model,
                    is_offered=is_named,
                )
            vectors = engine.embed(tokens, current_request().owner, raise_if_dropped)
        return vectors, sum(map(len, tokens))


def _as_floats(vector: Vectors) -> object:
    return vector.tolist()


def _as_base64(vector: Vectors) -> object:
    return base64.b64encode(vector.astype("<f4").tobytes()).decode()
