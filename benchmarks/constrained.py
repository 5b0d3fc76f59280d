"""The cost of constrained decoding with a JSON schema."""

import json
import time
from collections.abc import Iterator
from functools import partial

from benchmarks.harness import Harness
from benchmarks.results import Result, paired

_TEXT = {"type": "string"}
PERSON = {
    "type": "object",
    "properties": {"name": _TEXT, "age": {"type": "integer"}, "city": _TEXT, "story": _TEXT},
    "required": ["name", "age", "city", "story"],
    "additionalProperties": False,
}
_SCHEMA = {"type": "array", "items": PERSON, "minItems": 20}


def json_schema(harness: Harness) -> Iterator[Result]:
    """Also measured without speculative decoding, whose gain hides the cost of the token masks."""

    def speed(fields: dict[str, object], round: int) -> float:
        harness.texts.reseed(f"schema {round}")
        bot = server.bot([{"role": "system", "content": f"Answer as {json.dumps(PERSON)}."}])
        server.wait_until_idle()
        began = time.perf_counter()
        turn = bot.say(
            f"Invent people: {harness.texts.sentence(6)}", 128, ignore_eos=True, **fields
        )
        return turn.tokens / (time.perf_counter() - began)

    for workload, flags in (
        ("With a JSON schema, against unconstrained text", []),
        ("… both without speculative decoding", ["--no-speculative-decoding"]),
    ):
        with harness.ours(4096, 4, *flags) as server:
            sides = partial(speed, {"json_schema": _SCHEMA}), partial(speed, {})
            sides[0](-1)  # Warm up: a process's first constraint builds a vocabulary index.
            yield paired(workload, "tokens/s", harness.rounds, *sides)
