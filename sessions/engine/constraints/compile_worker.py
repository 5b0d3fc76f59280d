"""The compile check: a program that compiles constraints within limits on CPU time and stack.

Some small grammars hang or crash llguidance, so each is compiled here before the service uses it.
A forked child does the work. When a grammar kills it, the parent reports that and forks another,
which is far quicker than starting Python again.

Each line of standard input is a job, [number, field, value, skip, CPU seconds], and gets one line
of output: {"job", "grammar", "problem", "seconds"}, or {"job", "signal"} if the child died of it.
`skip` says which of a JSON schema's keywords to leave out: see `_without_keywords`.
"""

import json
import mmap
import os
import re
import resource
import signal
import sys
import threading
import time
from functools import cache
from typing import Any, Literal
from urllib.parse import unquote

from llguidance import LLMatcher, LLParserLimits, LLTokenizer, grammar_from
from llguidance.gbnf_to_lark import is_lark_syntax

_STACK_BYTES = 2**21  # A quarter of what the service's threads have.
# These signals mean that the grammar is at fault: the CPU timer, a stack overflow or a crash.
_GRAMMAR_SIGNALS = {signal.SIGPROF, signal.SIGSEGV, signal.SIGBUS, signal.SIGABRT, signal.SIGILL}
_LONG_JOB_SECONDS = 0.1  # After such a job the child is replaced, which returns its memory.
_REPLACE_ME = 3  # An exit status.

_JSON_STYLE: Any = {
    "whitespace_flexible": False,  # Or a model can generate line breaks for ever.
    "item_separator": ", ",
    "key_separator": ": ",
    "json_allow_general_unicode_escapes": True,  # Some models were trained to write "\u00e9".
}

Skip = Literal["nothing", "unenforceable", "costly"]

# OpenAPI keeps its definitions under `components.schemas`.
_ONE_SCHEMA = ("items", "additionalItems", "additionalProperties", "components")
_SCHEMA_LISTS = ("items", "prefixItems", "anyOf", "oneOf", "allOf")
_SCHEMA_MAPS = ("properties", "patternProperties", "$defs", "definitions", "schemas")
_COSTLY_KEYWORDS = (
    *("pattern", "patternProperties", "format", "minLength", "maxLength", "multipleOf"),
    *("minItems", "maxItems", "minProperties", "maxProperties"),
)
_LIMITS = LLParserLimits(verbose_errors=False)


def lark_string(text: str) -> str:
    return json.dumps(text, ensure_ascii=False).replace("\x7f", r"\x7f")


def _grammar(field: str, value: Any) -> str:
    """Convert a request field's value to llguidance's grammar format."""
    if field == "json_schema":
        return LLMatcher.grammar_from_json_schema(value, defaults=_JSON_STYLE)
    if field == "choices":
        return f"start: CHOICE\nCHOICE: {' | '.join(map(lark_string, value))}"
    if field != "grammar":
        return LLMatcher.grammar_from_regex(value)
    text = value.lstrip("\ufeff").replace("\r\n", "\n")
    if not is_lark_syntax(text):  # The converter from GBNF drops these escapes' leading zeros.
        text = re.sub(r"\\(?:u([0-9a-fA-F]{4})|U([0-9a-fA-F]{8})|.)", _unescape, text)
    return grammar_from("gbnf", text)


def _unescape(escape: re.Match[str]) -> str:
    if not (digits := escape[1] or escape[2]):
        return escape[0]
    if (code := int(digits, 16)) > sys.maxunicode:
        raise ValueError(f"{escape[0]} is no character")
    return f"\\x{code:02x}" if code < 256 else chr(code)


def _checked_grammar(field: str, value: Any) -> tuple[str, str]:
    try:
        grammar = _grammar(field, value)
        return grammar, LLMatcher.validate_grammar(grammar, limits=_LIMITS)
    except ValueError as error:
        return "", str(error)


def _without_keywords(schema: Any, root: dict[str, Any], skip: Skip) -> Any:
    """A copy without the keywords that fail to compile, or that contradict an earlier keyword.

    "costly" also drops every keyword that can be slow to compile.
    """
    if not isinstance(schema, dict):
        return schema if isinstance(schema, bool) else {}
    kept: dict[str, Any] = {}
    assertions: dict[str, Any] = {}  # The kept keywords that have no subschema.
    for keyword in sorted(schema, key=lambda keyword: keyword != "type"):
        value = schema[keyword]
        if skip == "costly" and keyword in _COSTLY_KEYWORDS:
            continue
        if keyword in _SCHEMA_MAPS and isinstance(value, dict):
            if keyword != "patternProperties" or _compiles({keyword: dict.fromkeys(value, True)}):
                kept[keyword] = {k: _without_keywords(v, root, skip) for k, v in value.items()}
        elif keyword in _SCHEMA_LISTS and isinstance(value, list) and value:
            kept[keyword] = [_without_keywords(each, root, skip) for each in value]
        elif keyword in _ONE_SCHEMA:
            kept[keyword] = _without_keywords(value, root, skip)
        elif keyword == "$ref":
            if _resolves(value, root):
                kept[keyword] = value
        elif _compiles(assertions | {keyword: value}):
            kept[keyword] = assertions[keyword] = value
    if "patternProperties" in schema and "patternProperties" not in kept:
        kept.pop("additionalProperties", None)  # It would now apply to the matching keys too.
    if any(key not in assertions.get("required", ()) for key in kept.get("properties", ())):
        kept.pop("minProperties", None)  # llguidance would not count the optional properties.
    return kept


def _compiles(schema: dict[str, Any]) -> bool:
    return _schema_compiles(json.dumps({"x-guidance": {"lenient": True}, **schema}))


@cache
def _schema_compiles(schema: str) -> bool:
    return not _checked_grammar("json_schema", json.loads(schema))[1]


def _resolves(reference: Any, root: dict[str, Any]) -> bool:
    """Whether `reference` is a JSON pointer to a part of `root`."""
    if not (isinstance(reference, str) and re.fullmatch(r"#(/.*)?", reference)):
        return False
    target: Any = root
    try:
        for part in unquote(reference).split("/")[1:]:
            key = part.replace("~1", "/").replace("~0", "~")
            target = target[int(key) if isinstance(target, list) else key]
    except (LookupError, TypeError, ValueError):
        return False
    return isinstance(target, dict | bool)


def _compile(field: str, value: Any, skip: Skip, tokenizer: LLTokenizer) -> tuple[str, str]:
    if skip != "nothing":
        value = _without_keywords(value, value, skip)
        _schema_compiles.cache_clear()
    grammar, problem = _checked_grammar(field, value)
    if not problem:  # Only to spend the CPU time. Without the model's tokenizer, it may fail.
        LLMatcher(tokenizer, grammar, log_level=0, limits=_LIMITS).compute_bitmask()
    return grammar, problem


def _answer(**fields: object) -> None:
    print(json.dumps(fields), flush=True)


def _serve(tokenizer: LLTokenizer, current_job: memoryview) -> None:
    """The child's loop. The service sends one job at a time, so no other is lost with the child."""
    try:
        for line in sys.stdin:
            number, field, value, skip, cpu_seconds = json.loads(line)
            current_job[0] = number
            started = time.thread_time()
            signal.setitimer(signal.ITIMER_PROF, cpu_seconds)  # Not wall time: it may be busy here.
            grammar, problem = _compile(field, json.loads(value), skip, tokenizer)
            signal.setitimer(signal.ITIMER_PROF, 0)
            seconds = time.thread_time() - started
            _answer(job=number, grammar=grammar, problem=problem, seconds=seconds)
            if seconds > _LONG_JOB_SECONDS:
                os._exit(_REPLACE_ME)
    except BaseException:  # A panic in llguidance, or too deep a recursion.
        os.abort()
    os._exit(0)


def _supervise() -> None:
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    threading.stack_size(_STACK_BYTES)
    tokenizer = LLTokenizer("byte")
    _compile("json_schema", {"type": "object"}, "nothing", tokenizer)  # Children start warm.
    current_job = memoryview(mmap.mmap(-1, 8)).cast("q")  # Shared with the children.
    while True:
        if (child := os.fork()) == 0:
            thread = threading.Thread(target=_serve, args=[tokenizer, current_job])
            thread.start()
            thread.join()
        status = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
        if -status in _GRAMMAR_SIGNALS:
            _answer(job=current_job[0], signal=-status)
        elif status != _REPLACE_ME:  # The input has closed, or something else killed the child.
            return


if __name__ == "__main__":
    _supervise()
