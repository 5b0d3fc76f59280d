"""Generating a call's arguments in a syntax that is not JSON.

Engines and upstreams can constrain only JSON to a schema. So the model writes the parameters
freely, as it was trained to, and they are checked against the schema's grammar. Any that are
invalid or missing are then generated as JSON, under the constraint.
"""

import json
import re
from contextlib import suppress
from typing import Any

from sessions.engine.constraints.validation import conforms
from sessions.errors import InvalidRequest
from sessions.prompt.tools.parameters import ParameterSyntax, Reading
from sessions.prompt.tools.syntax import escaped, parse_json
from sessions.records import Json
from sessions.reply.stages import CutShort, Stages, StageWriter
from sessions.reply.tools.json_arguments import generate_json
from sessions.tokenizer import Tokenizer

_TRIAL_TOKENS = 32
"""A model that has not begun a parameter after so many tokens does not know the syntax."""
_REPAIR_PROMPT = "\nThe corrected arguments, as JSON:\n"


class ParameterGenerator:
    """Generates the parameters of one call, from the end of the tool's name."""

    def __init__(
        self, writer: StageWriter, syntax: ParameterSyntax, middle: str, closing: str, schema: Json
    ) -> None:
        """`middle` and `closing` are the markup before and after the parameters."""
        self._writer = writer
        self._syntax = syntax
        self._middle = middle
        self._closing = closing
        self._schema = schema
        properties = schema.get("properties")
        self._properties: Json = properties if isinstance(properties, dict) else {}

    def run(self) -> Stages[tuple[Json, str]]:
        """Returns valid arguments, and the markup after them that the model has written already."""
        writer = self._writer
        before = writer.written
        text, reading = yield from self._attempt()
        markup = self._middle + self._syntax.markup + self._closing
        writer.written += _escape_except(markup, text, writer.tokenizer)
        writer.keep_sampled_tokens()
        if reading.end is not None:
            arguments = reading.best_values()
            if not conforms(arguments, self._schema):
                arguments = self._valid_values(reading)
            if len(arguments) == len(reading.values) and conforms(arguments, self._schema):
                return arguments, text[reading.end :]
        repaired = yield from self._repair(reading)
        # Later calls should follow a correct example.
        corrected = self._syntax.write(escaped(repaired, writer.tokenizer.escape))
        writer.written = before + self._middle + corrected
        return repaired, ""

    def _attempt(self) -> Stages[tuple[str, Reading]]:
        """Let the model write until the parameters are closed, or until it is clearly lost."""
        writer = self._writer
        stop = re.sub(r"^[^<]+(?=<)", "", self._closing)  # Its tag, if it has one.
        max_tokens: int | None = max(min(_TRIAL_TOKENS, writer.tokens_left // 3), 1)
        stops = [stop]
        tokens: list[int] = []
        while True:
            stage = yield from writer.generate_tokens(tokens, stops, max_tokens)
            tokens += [token for token in stage.ids if token not in writer.tokenizer.end_tokens]
            text = writer.tokenizer.decode(tokens)
            reading = self._syntax.read(text, self._middle, self._closing, self._properties)
            if reading.end is not None or stage.reason == "eos":
                return text, reading
            if stage.reason == "cancelled":
                raise CutShort("cancelled")
            if not (reading.values or self._could_begin(text)):
                return text, reading
            # The stop string was part of a value, or the trial is over, perhaps in mid-stop.
            max_tokens = None
            stops = [stop[n:] for n in range(len(stop)) if text.endswith(stop[:n])]

    def _could_begin(self, text: str) -> bool:
        return self._syntax.could_begin(text, self._middle, self._closing, self._properties)

    def _valid_values(self, reading: Reading) -> dict[str, Any]:
        """The first meaning of each value that its property's schema allows."""
        each_optional = {**self._schema, "required": []}
        valid = {}
        for key, meanings in reading.values.items():
            for value in meanings:
                if conforms({key: value}, each_optional):
                    valid[key] = value
                    break
        return valid

    def _repair(self, reading: Reading) -> Stages[Json]:
        """Keep the valid values if possible, and generate the others under the constraint."""
        valid = self._valid_values(reading)
        if valid or reading.end is not None:
            with suppress(InvalidRequest):  # The schema of the others may be unsatisfiable.
                others = yield from self._generate_others(reading, valid)
                if conforms(others | valid, self._schema):
                    return others | valid
        return (yield from self._generate_json(self._schema))

    def _generate_others(self, reading: Reading, valid: Json) -> Stages[dict[str, Any]]:
        others = {key: schema for key, schema in self._properties.items() if key not in valid}
        required = self._schema.get("required")
        wanted = [*reading.values, *(required if isinstance(required, list) else ())]
        lacking = [key for key in others if key in wanted]
        may_have_more = others and reading.end is None
        if not (lacking or may_have_more):
            return {}
        schema = {**self._schema, "properties": others, "required": lacking}
        return (yield from self._generate_json(schema))

    def _generate_json(self, schema: Json) -> Stages[dict[str, Any]]:
        self._writer.written += _REPAIR_PROMPT
        text = yield from generate_json(self._writer, schema)
        self._writer.written += self._writer.tokenizer.escape(text)
        try:
            arguments = dict(parse_json(text))
            json.dumps(arguments, allow_nan=False)
        except ValueError:  # A number such as 1e999 is too large to keep.
            raise CutShort("length") from None
        return arguments


def _escape_except(markup: str, text: str, tokenizer: Tokenizer) -> str:
    """Escape `text`, but keep the special tokens that occur in `markup`."""
    return "".join(
        part if is_special and part in markup else tokenizer.escape(part)
        for part, is_special in tokenizer.parts(text)
    )
