"""What a stored reply was generated from, so that its author can see why the model said it.

The keys are stored and exported. `window_start`, `recalled` and `pins` hold message ids.
"""

import json
import secrets
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from sessions.config.settings import Settings
from sessions.hashing import digest
from sessions.params.sampling import DEFAULT_PARAMS, NO_CONSTRAINT, ChatFields, SamplingParams
from sessions.records import Json, Reply

_SEEDS = 2**31 - 2**16  # Upstreams take 31 bits, and the stages of a reply count up from the seed.
_ALWAYS_LISTED = ("max_length", "temperature", "top_k", "top_p", "min_p", "repetition_penalty")
_LISTED_APART = ("model", "lora", "seed", "stream")
_HOLD_TEXT = ("template_vars", "stop", "stop_regex", *NO_CONSTRAINT)
_LONGEST_VALUE = 1024  # Characters of JSON. A schema of 64 KiB must not be stored with every reply.
_TOO_LONG = "(too long to store)"
_SHAPE_THE_PROMPT = ("model", "max_length", "context_length", "lora", "think", "template_vars")


class Origin(NamedTuple):
    """What a request that stores its reply knows beyond the prompt and the sampling parameters."""

    requested: SamplingParams
    """The request's own layer of parameters."""
    random_seed: int
    """See `Request.random_seed`."""
    window_start: int | None = None
    pins: Sequence[int] = ()
    has_summary: bool = False


def new_seed(*entropy: object) -> int:
    """A random seed, or the one that `entropy` determines."""
    return int(digest(*entropy), 16) % _SEEDS if entropy else secrets.randbelow(_SEEDS)


def provenance_of(origin: Origin, params: SamplingParams, reply: Reply) -> Json:
    """Parameters that have their built-in default are left out, apart from the main ones."""
    requested = origin.requested.given()
    # Text in a conversation's settings must go when a PUT replaces it, so only the request's stays.
    params = params.replace(**{name: getattr(origin.requested, name) for name in _HOLD_TEXT})
    listed = {}
    for name in ChatFields.model_fields:
        value = getattr(params, name)
        is_set = name in params.model_fields_set and value != getattr(DEFAULT_PARAMS, name)
        if name in _ALWAYS_LISTED or ((is_set or name in requested) and name not in _LISTED_APART):
            listed[name] = value if is_kept(value) else _TOO_LONG
    memory = {"pins": list(origin.pins), "has_summary": origin.has_summary}
    memory["recalled_elsewhere"] = list(reply.recalled_elsewhere)
    memory["sources"] = [passage.id for passage in reply.sources]
    return {
        "model": reply.model,
        "adapter": params.lora,
        "seed": origin.random_seed if params.seed == -1 else params.seed,
        "params": listed,
        "from_request": [name for name in requested if name != "stream"],
        "window_start": origin.window_start,
        "recalled": list(reply.recalled),
        **{name: value for name, value in memory.items() if value},
    }


def continued(old: Json | None, added: Json | None) -> Json | None:
    """That of the continuation. The reply still draws on what was recalled for its start."""
    if not (old and added):
        return added
    joined = {
        name: [*old[name], *(each for each in added.get(name, ()) if each not in old[name])]
        for name in old.keys() & {"recalled", "recalled_elsewhere", "sources"}
    }
    return {**added, **joined}


def is_kept(value: object) -> bool:
    """Whether a provenance has room for this value of a parameter."""
    return len(json.dumps(value)) <= _LONGEST_VALUE


def without_constraints(provenance: Json) -> Json:
    """For an edited reply. A constraint such as `choices` may spell out the old text."""
    params = {k: v for k, v in provenance["params"].items() if k not in NO_CONSTRAINT}
    return {**provenance, "params": params}


def prompt_params(provenance: Json, settings: Settings) -> SamplingParams:
    """The parameters by which the reply's request shaped its prompt, as the next one may too."""
    values = {**provenance["params"], "model": provenance["model"], "lora": provenance["adapter"]}
    names = [name for name in provenance["from_request"] if name in _SHAPE_THE_PROMPT]
    given = {name: values.get(name) for name in names if values.get(name) != _TOO_LONG}
    return ChatFields.parse(given, settings).sampling_params()


def with_new_ids(provenance: Json, new_ids: Mapping[int, int]) -> Json:
    """For a copy of the reply. Messages that were not copied are left out."""
    lists = {
        name: [new_ids[each] for each in provenance[name] if each in new_ids]
        for name in provenance.keys() & {"recalled", "pins"}
    }
    return {**provenance, "window_start": new_ids.get(provenance["window_start"]), **lists}
