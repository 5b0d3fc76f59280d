"""Plain Python functions as tools: their schemas, and calling them with a model's arguments."""

import asyncio
import inspect
import json
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from functools import lru_cache
from typing import Any, get_type_hints

from sessions.client._errors import InvalidRequest
from sessions.client._records import Json

Function = Callable[..., Any]


class Functions:
    def __init__(self, functions: Iterable[Function], *, is_blocking: bool) -> None:
        self._is_blocking = is_blocking
        self._by_name: dict[str, Function] = {}
        for function in functions:
            name = getattr(function, "__name__", "")
            if not (callable(function) and name.isidentifier()) or name in self._by_name:
                raise InvalidRequest(f"functions needs a name of its own for each: {function!r}.")
            self._by_name[name] = function
        self.tools = [_tool(*each) for each in self._by_name.items()]

    async def result_of(self, call: Json) -> str:
        """An error is a result too, so that the model can correct its call or say what failed."""
        name = call["function"]["name"]
        try:
            if name not in self._by_name:
                raise LookupError(f"there is no function {name}")
            function = self._by_name[name]
            given = _parameters(function).model_validate_json(call["function"]["arguments"])
            names = _names(function)
            arguments = {names[int(key[1:])]: getattr(given, key) for key in given.model_fields_set}
            result = await self._call(function, arguments)
            return result if isinstance(result, str) else _as_json(result)
        except Exception as error:
            return f"Error: {type(error).__name__}: {error}"

    async def _call(self, function: Function, arguments: Json) -> object:
        if not self._is_blocking:
            is_async = inspect.iscoroutinefunction(function)
            result = (
                function(**arguments)
                if is_async
                else await asyncio.to_thread(function, **arguments)
            )
            return await result if inspect.isawaitable(result) else result
        if not inspect.iscoroutine(result := function(**arguments)):
            return result
        with ThreadPoolExecutor(1) as thread:  # This thread may be inside an event loop.
            return thread.submit(asyncio.run, result).result()


def _tool(name: str, function: Function) -> Json:
    try:
        schema = _parameters(function).model_json_schema()
    except Exception as error:
        reason = str(error).partition("\n")[0]
        raise InvalidRequest(f"The signature of {name} gives no JSON schema: {reason}") from error
    for each in (schema, *schema["properties"].values()):
        each.pop("title", None)  # It only repeats a name.
    described = {"name": name, "description": inspect.getdoc(function) or "", "parameters": schema}
    return {"type": "function", "function": described}


def _names(function: Function) -> list[str]:
    parameters = inspect.signature(function).parameters.values()
    if any(each.kind is each.POSITIONAL_ONLY for each in parameters):
        raise TypeError("its parameters must be given by name")
    return [p.name for p in parameters if p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)]


@lru_cache(maxsize=256)
def _parameters(function: Function) -> Any:
    """A pydantic model. Its fields are numbered, as a name such as `json` would be refused."""
    from pydantic import Field, create_model  # It takes long to import.

    hints = get_type_hints(function, include_extras=True)
    signature = inspect.signature(function).parameters
    fields: Json = {}
    for number, name in enumerate(_names(function)):
        default = signature[name].default
        given = ... if default is inspect.Parameter.empty else default
        fields[f"p{number}"] = (hints.get(name, Any), Field(given, alias=name))
    return create_model("Parameters", **fields)


def _as_json(result: object) -> str:
    from pydantic_core import to_jsonable_python

    return json.dumps(to_jsonable_python(result, fallback=str), ensure_ascii=False)
