"""The `humaneval` command: generates completions for HumanEval problems in batches."""

import io
import json
import re
import time
import tokenize
from collections import deque
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor, as_completed
from contextlib import closing
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from sessions.backends.loader import load_backend
from sessions.config.settings import Settings
from sessions.engine.base import Delta, Engine, Request
from sessions.engine.cancellation import CancelReason
from sessions.engine.engine import LocalEngine
from sessions.errors import StartError
from sessions.model_tools.humaneval_files import Problems, resume
from sessions.model_tools.progress import bars
from sessions.params.sampling import SamplingParams
from sessions.reply.params import ParamResolver

_MIN_CONTEXT = 1024
_CHARACTERS_PER_TOKEN = 2.2  # A low estimate for code, under any tokenizer.
_LINE_AT_MARGIN = re.compile(r"^[^\s#]|(?<=\n\n)#", re.M)


def run(
    settings: Settings,
    problems: Problems,
    output: Path,
    fields: Mapping[str, Any],
    samples: int,
    limit: int | None,
) -> str:
    """Append the missing samples to `output`, and return a summary line."""
    done = resume(output, problems)
    wanted = [task_id for task_id in list(problems)[:limit] for _ in range(samples - done[task_id])]
    if not wanted:
        return f"{output} has its {done.total()} samples already."
    longest = max(len(problems[task_id]["prompt"]) for task_id in wanted) / _CHARACTERS_PER_TOKEN
    length = settings.length or max(int(longest) + fields["max_length"], _MIN_CONTEXT)
    settings = replace(
        settings, length=length, kv_cache_ram=0, kv_cache_disk=0, prefill_chunk=settings.batch_size
    )
    # The engine closes before the pool, which releases the threads that wait on it.
    with (
        ThreadPoolExecutor(settings.slots + 2) as pool,
        closing(LocalEngine(partial(load_backend, settings), settings)) as engine,
        output.open("a") as out,
        bars() as progress,
    ):
        began = time.perf_counter()
        # A prompt ends in a line break, which many tokenizers join to the indentation after it.
        params = ParamResolver(
            engine.model, settings.model, SamplingParams.from_stored(fields)
        ).resolve(SamplingParams(stream=True, token_healing=True))
        prompts = {
            task_id: _tokens(engine, task_id, problems[task_id]["prompt"], params)
            for task_id in wanted
        }
        futures = {
            pool.submit(_complete, engine, prompts[task_id], params): task_id for task_id in wanted
        }
        for future in progress.track(as_completed(futures), len(futures), description="Completing"):
            sample = {"task_id": futures[future], "completion": future.result()}
            print(json.dumps(sample), file=out, flush=True)
    earlier = f", beside {done.total()} from before" if done else ""
    return (
        f"Wrote {len(wanted)} samples to {output} in {time.perf_counter() - began:.0f} s{earlier}."
    )


def function_end(body: str) -> int | None:
    """The offset of the first line after the function's body, or None if it has not ended."""
    for line in _LINE_AT_MARGIN.finditer(body):
        try:
            deque(tokenize.generate_tokens(io.StringIO(body[: line.start()]).readline), maxlen=0)
        except (tokenize.TokenError, SyntaxError) as error:
            if "EOF" in str(error):  # Inside a string or brackets.
                continue
        return line.start()
    return None


def _tokens(engine: Engine, task_id: str, prompt: str, params: SamplingParams) -> Sequence[int]:
    tokenizer, context = engine.model.tokenizer, engine.model.context
    tokens = tokenizer.encode(tokenizer.escape(prompt), add_bos=tokenizer.wants_bos)
    if not tokens:
        raise StartError(f"The prompt of {task_id!r} is empty.")
    if (needed := len(tokens) + max(params.max_length, 1)) > context:
        advice = "Raise --length, or lower --max-new-tokens."
        raise StartError(
            f"{task_id!r} needs {needed} tokens, and the context holds {context}. {advice}"
        )
    return tokens


def _complete(engine: Engine, prompt: Sequence[int], params: SamplingParams) -> str:
    request = Request(prompt, params)
    text = ""
    for event in engine.submit(request):
        if isinstance(event, Delta):
            text += event.text
            if (end := function_end(text)) is not None:
                request.cancellation.cancel(CancelReason.REQUESTED)
                return text[:end]
    return text
