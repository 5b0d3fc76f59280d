"""The Transformers back end over HTTP, compared with `model.generate` called directly."""

import time
from collections.abc import Iterator

from benchmarks.harness import MODEL, Harness
from benchmarks.results import Result, paired
from benchmarks.servers import SAMPLING
from benchmarks.throughput import STORYTELLER, story_query, tokens_per_second
from sessions.model_files.source import find_model

_LENGTH = 48


def transformers(harness: Harness) -> Iterator[Result]:
    from transformers import AutoModelForCausalLM, AutoTokenizer, logging

    logging.disable_progress_bar()
    folder = find_model(MODEL)
    tokenizer = AutoTokenizer.from_pretrained(folder)
    model = AutoModelForCausalLM.from_pretrained(folder, dtype="float32")
    sampling = SAMPLING | {"do_sample": True}
    flags = ["--backend", "transformers", "--device", "cpu"]
    with harness.ours(4096, 8, *flags, model=MODEL) as server:

        def generate(round: int) -> float:
            server.wait_until_idle()
            messages = [*STORYTELLER, {"role": "user", "content": story_query(harness)}]
            began = time.perf_counter()
            prompt = tokenizer.apply_chat_template(
                messages, add_generation_prompt=True, return_tensors="pt"
            )
            model.generate(**prompt, **sampling, min_new_tokens=_LENGTH, max_new_tokens=_LENGTH)
            return _LENGTH / (time.perf_counter() - began)

        generate(0)
        for bots, name in ((1, "one stream"), (8, "8 streams in total")):
            yield paired(
                f"Transformers: {name}, against one `generate` call",
                "tokens/s",
                harness.long_rounds,
                lambda round, bots=bots: tokens_per_second(server, harness, bots, _LENGTH),
                generate,
            )
