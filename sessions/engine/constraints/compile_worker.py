"""A program that compiles one constraint, and dies if that takes too much time or stack.

Some small grammars hang or crash llguidance, so none reaches the service's process untried.
It reads [field, value] as JSON, and writes [grammar, problem].
"""

import json
import re
import signal
import sys
import threading
from typing import Any

from llguidance import LLMatcher, LLParserLimits, LLTokenizer, grammar_from
from llguidance.gbnf_to_lark import is_lark_syntax

CPU_SECONDS = 1.0
_STACK_BYTES = 2**21  # A quarter of what the service's threads have.

# With free white space, a model can go on with line breaks for ever.
_JSON_STYLE: Any = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}


def lark_string(text: str) -> str:
    return json.dumps(text, ensure_ascii=False).replace("\x7f", r"\x7f")


def _grammar(field: str, value: Any) -> str:
    if field == "json_schema":
        return LLMatcher.grammar_from_json_schema(value, defaults=_JSON_STYLE)
    if field == "choices":
        return f"start: CHOICE\nCHOICE: {' | '.join(map(lark_string, value))}"
    if field != "grammar":
        return LLMatcher.grammar_from_regex(value)
    text = value.lstrip("\ufeff").replace("\r\n", "\n")
    if not is_lark_syntax(text):  # The converter from GBNF drops these escapes' leading zeros.
        text = re.sub(r"\\(?:u([0-9a-fA-F]{4})|U([0-9a-fA-F]{8})|.)", _unescaped, text)
    return grammar_from("gbnf", text)


def _unescaped(escape: re.Match[str]) -> str:
    if not (digits := escape[1] or escape[2]):
        return escape[0]
    if (code := int(digits, 16)) > sys.maxunicode:
        raise ValueError(f"{escape[0]} is no character")
    return f"\\x{code:02x}" if code < 256 else chr(code)


def _try(field: str, value: Any) -> None:
    limits = LLParserLimits(verbose_errors=False)
    try:
        grammar = _grammar(field, value)
        problem = LLMatcher.validate_grammar(grammar, limits=limits)
    except ValueError as error:
        grammar, problem = "", str(error)
    if not problem:  # Only for the time: without the model's tokens, it may well fail.
        LLMatcher(LLTokenizer("byte"), grammar, log_level=0, limits=limits).compute_bitmask()
    print(json.dumps([grammar, problem]))


if __name__ == "__main__":
    threading.stack_size(_STACK_BYTES)
    signal.setitimer(signal.ITIMER_PROF, CPU_SECONDS)  # Not wall time: the machine may be busy.
    threading.Thread(target=_try, args=json.load(sys.stdin)).start()
