"""The data that sets each API apart: its defaults, its field names and the shape of its errors."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field

from sessions.errors import ContextExceeded, InvalidBody, SessionsError, UnknownConversation
from sessions.params.sampling import DEFAULT_PARAMS, LLAMA_SAMPLERS, SamplingParams
from sessions.web.http.errors import status_of

LLAMA_RANDOM_SEED = 2**32 - 1

_ERROR_TYPES = {
    401: "authentication_error",
    403: "permission_error",
    404: "not_found_error",
    429: "rate_limit_error",
    503: "unavailable_error",
}


def _nested_error(error: SessionsError) -> dict[str, object]:
    status = status_of(error)
    kind = _ERROR_TYPES.get(status, "invalid_request_error" if status < 500 else "server_error")
    return {"message": str(error), "type": kind, "code": status}


def _openai_error(error: SessionsError) -> dict[str, object]:
    nested = _nested_error(error) | {"code": error.code, "param": error.field}
    if isinstance(error, ContextExceeded):
        # OpenAI's wording, which LiteLLM and others look for in place of the code.
        length = error.details["context_length"]
        opening = f"This model's maximum context length is {length} tokens."
        nested |= {"code": "context_length_exceeded", "message": f"{opening} {error}"}
    elif isinstance(error, UnknownConversation):
        nested["message"] = "There is no conversation with that id."
    return {"error": nested}


def _llama_server_error(error: SessionsError) -> dict[str, object]:
    nested = _nested_error(error)
    if isinstance(error, ContextExceeded):
        nested["type"] = "exceed_context_size_error"
        nested["n_prompt_tokens"] = error.details["prompt_tokens"]
        nested["n_ctx"] = error.details["context_length"]
    return {"error": nested}


@dataclass(frozen=True, kw_only=True)
class ApiProfile:
    """One API's conventions. With request bodies and a `Formatter`, that is all an API is."""

    paths: tuple[str, ...] = ()
    """Its routes. A path that ends in a slash stands for all below it."""
    defaults: SamplingParams = DEFAULT_PARAMS
    """The sampling defaults that the API's clients expect, in place of the server's."""
    field_names: Mapping[str, str] = field(default_factory=dict)
    """Its name for each of our fields that it names differently."""
    nested_error: Callable[[SessionsError], dict[str, object]] | None = None
    """Writes an error as an object under `error`. None stands for our own flat shape."""

    def error_body(self, error: SessionsError) -> dict[str, object]:
        own_name = self.field_names.get(error.field or "")
        if own_name and not isinstance(error, InvalidBody):
            error = error.renamed(own_name)
        return self.nested_error(error) if self.nested_error else error.as_json()


NATIVE = ApiProfile()

OPENAI = ApiProfile(
    paths=("/v1/",),
    defaults=SamplingParams(max_length=-1, think_budget=-1, call_budget=0),
    nested_error=_openai_error,
)

LLAMA_SERVER = ApiProfile(
    paths=("/completion", "/tokenize", "/detokenize", "/props"),
    defaults=DEFAULT_PARAMS.replace(
        max_length=-1,
        temperature=0.8,
        top_k=40,
        top_p=0.95,
        min_p=0.05,
        typical=1.0,
        top_n_sigma=-1.0,
        seed=LLAMA_RANDOM_SEED,
        logprobs=0,
        repetition_penalty=1.0,
        repetition_range=64,
        dry_penalty_last_n=64,
        samplers=LLAMA_SAMPLERS,
        penalize_prompt=True,
    ),
    field_names={
        "max_length": "n_predict",
        "typical": "typical_p",
        "logprobs": "n_probs",
        "repetition_penalty": "repeat_penalty",
        "repetition_range": "repeat_last_n",
    },
    nested_error=_llama_server_error,
)

GUIDANCE = ApiProfile(
    paths=("/api/v1/",),
    defaults=SamplingParams(
        max_length=1000,
        temperature=0,
        top_k=0,
        top_p=1,
        repetition_penalty=1,
        # guidance's `select` biases its options and reads their logprobs, so the bias must count.
        post_sampling_probs=True,
    ),
    field_names={"regex": "pattern", "query": "prompt"},
)

EXLLAMA_WEBSOCKET = ApiProfile(
    defaults=SamplingParams(repetition_range=-1, penalize_prompt=True),
    field_names={"stop": "stop_conditions", "logit_bias": "bann_bann"},
)


def profile_of(path: str) -> ApiProfile:
    """Go by the path, because a guard may refuse a request before it has been routed."""
    for profile in (OPENAI, LLAMA_SERVER, GUIDANCE):
        if any(path.startswith(own) if own.endswith("/") else path == own for own in profile.paths):
            return profile
    return NATIVE
