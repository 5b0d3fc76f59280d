"""The compile check: a program that compiles one constraint within limits on CPU time and stack.

Some small grammars hang or crash llguidance, so each is compiled here before the service uses it.
The program reads [field, value] as JSON from standard input, and prints [grammar, problem].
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

# With flexible white space, a model can generate line breaks for ever.
_JSON_STYLE: Any = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}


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


def _compile(field: str, value: Any) -> None:
    limits = LLParserLimits(verbose_errors=False)
    try:
        grammar = _grammar(field, value)
        problem = LLMatcher.validate_grammar(grammar, limits=limits)
    except ValueError as error:
        grammar, problem = "", str(error)
    if not problem:  # Only to spend the CPU time. Without the model's tokenizer, it may fail.
        LLMatcher(LLTokenizer("byte"), grammar, log_level=0, limits=limits).compute_bitmask()
    print(json.dumps([grammar, problem]))


if __name__ == "__main__":
    threading.stack_size(_STACK_BYTES)
    signal.setitimer(signal.ITIMER_PROF, CPU_SECONDS)  # Not wall time: the machine may be busy.
    threading.Thread(target=_compile, args=json.load(sys.stdin)).start()
