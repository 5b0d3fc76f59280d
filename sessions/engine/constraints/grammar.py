"""From a request's constraint or stop pattern to a grammar that llguidance can safely be given."""

import json
import subprocess
import sys
import threading
import time
from functools import lru_cache

from llguidance import LLMatcher, LLParserLimits, LLTokenizer

from sessions.engine.constraints import compile_worker
from sessions.errors import InvalidRequest
from sessions.sampling_params import SamplingParams

_TRIALS_AT_ONCE = threading.Semaphore(2)
_LONGEST_PROBLEM = 400
_SECONDS_EACH, _SECONDS_OVER = 0.05, 0.5  # Of the thread's own time.


class Guard:
    """Around each use of matchers. All other streams wait, so they may be slow only briefly."""

    def __init__(self, field: str, *matchers: LLMatcher) -> None:
        self._field, self._matchers = field, matchers
        self._began = self._over = 0.0

    def __enter__(self) -> None:
        self._began = time.thread_time()

    def __exit__(self, *_: object) -> None:
        for each in self._matchers:
            check(each, self._field)
        self._over = max(self._over + time.thread_time() - self._began - _SECONDS_EACH, 0)
        if self._over > _SECONDS_OVER:
            raise refusal(self._field, "it takes too long to follow. Simplify it")


def constraint_grammar(params: SamplingParams) -> str | None:
    field = params.constraint
    return _grammar(field, json.dumps(getattr(params, field))) if field else None


def stop_grammars(params: SamplingParams) -> tuple[str, str] | None:
    """For a match, and for any text that ends in one."""
    if not params.stop_regex:
        return None
    pattern = "|".join(f"(?:{each})" for each in params.stop_regex)
    match, ending = (
        _grammar("stop_regex", json.dumps(p)) for p in (pattern, f"(?s:.*)(?:{pattern})")
    )
    if matcher(byte_tokenizer(), match, "stop_regex").is_accepting():
        raise refusal("stop_regex", "it matches the empty text")
    return match, ending


@lru_cache(maxsize=1)
def byte_tokenizer() -> LLTokenizer:
    return LLTokenizer("byte", slices=[])


def matcher(tokenizer: LLTokenizer, grammar: str, field: str) -> LLMatcher:
    made = LLMatcher(tokenizer, grammar, log_level=0, limits=LLParserLimits(verbose_errors=False))
    check(made, field)
    return made


def check(matcher: LLMatcher, field: str) -> None:
    if matcher.is_error():
        raise refusal(field, matcher.get_error())


def refusal(field: str, problem: str) -> InvalidRequest:
    problem = problem.replace("NoExtensionBias", "no text can satisfy it")
    problem = " ".join(problem.replace("<non-verbose/>", "").split())[:_LONGEST_PROBLEM]
    return InvalidRequest.about(field, f"cannot be used: {problem.rstrip('.')}.")


def _grammar(field: str, value: str) -> str:
    grammar, problem = _tried(field, value)
    if problem:
        raise refusal(field, problem)
    return grammar


@lru_cache(maxsize=256)
def _tried(field: str, value: str) -> list[str]:
    with _TRIALS_AT_ONCE:
        command, given = [sys.executable, "-P", compile_worker.__file__], f'["{field}", {value}]'
        result = subprocess.run(command, input=given.encode(), capture_output=True)
    if result.returncode < 0 or (result.returncode == 0 and not result.stdout):
        return ["", "it is too large or too deeply nested to compile quickly. Simplify it"]
    result.check_returncode()
    return list(json.loads(result.stdout))
