"""The settings of the models beside the default one, such as those of `[models.NAME]` tables."""

from collections.abc import Mapping
from dataclasses import fields, replace
from typing import NamedTuple

from pydantic import TypeAdapter, ValidationError

from sessions.config.loading import USED_WITH_UPSTREAM, did_you_mean, setting_name, with_values
from sessions.config.settings import PER_MODEL, EngineSettings, Settings
from sessions.errors import StartError
from sessions.params.sampling import NO_CONSTRAINT, ChatFields

_TABLE_KEYS = set(PER_MODEL) - {"cache_dir"}
_NOT_INHERITED = (
    *("model", "model_name", "lora", "draft_model", "mmproj", "template", "backend", "remote"),
    *("scale", "ntk_scale", "rope_base", "models", "models_dir", "embedding_model"),
    *("upstream", "upstream_command", "upstream_key", "upstream_key_file"),
)
"""Top-level settings that describe only the default model. A table inherits all others."""
_MAX_NAME_LENGTH = 200


class ModelConfig(NamedTuple):
    """One model that the service offers. `settings.model_name` is its name."""

    settings: Settings
    is_embedding: bool = False
    states_kind: bool = True
    """Otherwise its files tell whether it is an embedding model."""

    @property
    def name(self) -> str:
        return self.settings.model_name


def from_table(top: Settings, name: str, table: object) -> ModelConfig:
    """`top` has the top-level settings. A bad value raises a `StartError` that names its table."""
    where = f"[models.{name}]"
    if not (name.strip() and name.isprintable() and len(name) <= _MAX_NAME_LENGTH):
        raise StartError(f"A model's name should be 1 to {_MAX_NAME_LENGTH} printable characters.")
    if isinstance(table, str):
        table = {"model": table}
    if not isinstance(table, dict):
        raise StartError(f"{where} should be a table, with the model's path or hub id in `model`.")
    values = {_key(where, key, value): value for key, value in table.items()}
    states_kind = any(values.get(key) is not None for key in ("embedding", "upstream", "lora"))
    is_embedding = _switch(values.pop("embedding", False), f"embedding in {where}")
    if not values.get("model"):
        raise StartError(f"{where} needs `model`: a path or a hub id.")
    inherited = _inherited(top, has_upstream=bool(values.get("upstream")))
    settings = with_values(inherited, values, where)
    own = settings.generation if "generation" in values else {}
    settings = replace(settings, generation=_generation(top, own))
    if is_embedding and (settings.upstream or settings.lora):
        raise StartError(f"{where} is an embedding model, which takes no upstream and no adapter.")
    return ModelConfig(replace(settings, model_name=name.strip()), is_embedding, states_kind)


def _key(where: str, key: str, value: object) -> str:
    name = "embedding" if key.lower() in ("embedding", "embeddings") else setting_name(key)
    if name == "embedding" or name in _TABLE_KEYS:
        return str(name)
    if name:
        raise StartError(f"{key} is a setting of the whole service. Move it above {where}.")
    if isinstance(value, dict):
        quoted = f'[models."{where.removeprefix("[models.")[:-1]}.{key}"]'
        raise StartError(
            f"{where} has the unknown table {key!r}. Quote a name with a dot: {quoted}."
        )
    raise StartError(f"{where} has the unknown key {key!r}.{did_you_mean(key)}")


def _switch(value: object, source: str) -> bool:
    try:
        return TypeAdapter(bool).validate_python(value)
    except ValidationError:
        raise StartError(f"{source} should be true or false.") from None


def _inherited(top: Settings, *, has_upstream: bool) -> Settings:
    reset = list(_NOT_INHERITED)
    if has_upstream:  # Otherwise each of them would get a warning that it has no effect.
        reset += [f.name for f in fields(EngineSettings) if f.name not in USED_WITH_UPSTREAM]
    defaults = Settings()
    return replace(top, **{name: getattr(defaults, name) for name in reset})


def _generation(top: Settings, own: Mapping[str, object]) -> dict[str, object]:
    """A table's `generation` over the top level's, whichever alias each uses for a parameter."""
    inherited, given = (ChatFields.parse(each, top).given() for each in (top.generation, own))
    replaced = {"lora", "logit_bias"}  # These and the token ids in `stop` belong to one model.
    if not given.keys().isdisjoint(NO_CONSTRAINT):
        replaced |= NO_CONSTRAINT.keys()
    if "stop" in inherited:
        inherited["stop"] = [stop for stop in inherited["stop"] if isinstance(stop, str)]
    return {name: value for name, value in inherited.items() if name not in replaced} | given
