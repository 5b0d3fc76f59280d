"""Every field that a client can send, on any API."""

import sessions.web.api.exllama_ws.messages
import sessions.web.app  # noqa: F401 - defines the bodies of all routes
from sessions.params.validation import Fields


def every_field():
    """Each field with one of its models, under a name that a client would use."""
    seen = set()
    for model in _subclasses(Fields):
        if model.__module__.startswith("sessions.transfer"):
            continue
        for name, field in model.model_fields.items():
            validators = model.__pydantic_decorators__.field_validators.values()
            own = [v.func.__qualname__ for v in validators if name in v.info.fields]
            if (key := (name, repr(field), *own)) not in seen:
                seen.add(key)
                yield model, getattr(field.validation_alias, "choices", [name])[0]


def _subclasses(model):
    for subclass in model.__subclasses__():
        yield subclass
        yield from _subclasses(subclass)
