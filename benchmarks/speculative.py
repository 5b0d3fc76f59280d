"""Speculative decoding: a draft model, a hybrid's drafts, an MTP head, and where none can win."""

import json
import random
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from pathlib import Path

from benchmarks import hybrid
from benchmarks.chat_peers import ChatServer
from benchmarks.constrained import PERSON
from benchmarks.harness import Harness
from benchmarks.llama_cpp_source import llama_cpp_source
from benchmarks.quantised import FOLDER, quantised
from benchmarks.results import Result
from benchmarks.servers import SAMPLING, OurServer, PeerServer, Turn
from sessions.plumbing.files import replacing
from tests.support.constructed import agreeing
from tests.support.tiny_gguf import Shape, write_gguf

_QUESTIONS = (
    "How do vaccines work?",
    "What could I cook tonight with rice and eggs?",
    "My laptop is slow. What should I try?",
    "Why do leaves change colour in autumn?",
    "How can I get better at small talk?",
    "What caused the First World War?",
    "Plan a weekend in Lisbon for me.",
    "Is it better to rent or to buy a home?",
    "Write a birthday note for my grandmother.",
    "What is the difference between a virus and a bacterium?",
    "How do I start running as a beginner?",
    "Recommend three novels, and say why.",
    "My dog barks at night. What can I do?",
    "How does a fridge stay cold?",
    "What should I know before learning the guitar?",
    "Tell me about the moons of Jupiter.",
    "How do I ask my boss for a raise?",
    "Why is the sea salty?",
)
_SYSTEM = [{"role": "system", "content": "You are a helpful assistant."}]
_REPLY = 128
_DEFAULT_SAMPLING = {"repetition_penalty": 1}
"""The other timings have a penalty, which is off by default."""
_WITHOUT = "--no-speculative-decoding"
_WIDE_HYBRID = Shape(
    layers=32,
    width=2560,
    feed_forward=9216,
    heads=16,
    kv_heads=4,
    head_size=256,
    full_attention_interval=4,
    recurrent_heads=32,
    state_size=128,
    mtp_layers=1,
    has_head=True,
)
"""About the shape of Qwen3.5-4B."""
_NOISE = 0.19
"""With this much, llama-server accepts about 0.65 of its drafted tokens."""

AnyServer = OurServer | PeerServer


def draft_model(harness: Harness) -> Iterator[Result]:
    draft = quantised("HuggingFaceTB/SmolLM2-135M-Instruct", "Q8_0")
    for kind in ("Q8_0", "Q4_K_M"):
        harness = harness.with_model(quantised("HuggingFaceTB/SmolLM2-1.7B-Instruct", kind))
        ours = [["--draft-model", draft], []]
        peers = [[], ["--model-draft", draft, "--spec-type", "draft-simple"]]
        with _running(harness, ours, peers) as sides:
            result = _compare(harness, f"SmolLM2-1.7B {kind} with a draft model", sides)
        yield result.named(["Ours without", "llama-server", "llama-server"])


def mtp(harness: Harness) -> Iterator[Result]:
    harness = harness.with_model(_hybrid_with_head())
    with _running(harness, [[], [_WITHOUT]], [["--spec-type", "draft-mtp"], []]) as sides:
        name = "A 4B hybrid with an MTP head"
        result = _compare(harness, name, sides, length=_REPLY // 2, ignore_eos=True)
        body = {"n_predict": _REPLY // 2, "ignore_eos": True, **SAMPLING, **_DEFAULT_SAMPLING}
        replies = (
            sides[2].call("POST", "/completion", body | {"prompt": q}) for q in _QUESTIONS[:3]
        )
        counts = [reply["timings"] for reply in replies]
    yield (result := result.named(["Ours without", "llama-server with MTP", "llama-server"]))
    accepted, drafted = (sum(each[n] for each in counts) for n in ("draft_n_accepted", "draft_n"))
    name = "… the share of its drafts that llama-server accepts"
    yield Result(name, "%", [100 * accepted / drafted], peers=result.peers)


def hybrid_drafts(harness: Harness) -> Iterator[Result]:
    """Random weights never end a free string, so each field has a few short choices."""
    choices = {
        "name": ["Ada Lovelace", "Alan Turing", "Grace Hopper"],
        "age": [28, 41, 85],
        "city": ["London", "New York", "Manchester"],
        "story": ["short", "long", "untold"],
    }
    person = PERSON | {"properties": {key: {"enum": each} for key, each in choices.items()}}
    schema = json.dumps({"type": "array", "items": person, "minItems": 20})
    harness = harness.with_model(hybrid.four_bit_hybrid_file())
    with _running(harness, [[], [_WITHOUT]]) as sides:
        name = "A hybrid's reply under a JSON schema"
        yield _compare(harness, name, sides, json_schema=schema).named(["Ours without"])


def never_slower(harness: Harness) -> Iterator[Result]:
    draft = quantised("HuggingFaceTB/SmolLM2-135M-Instruct", "Q8_0")
    harness = harness.with_model(quantised("HuggingFaceTB/SmolLM2-1.7B-Instruct"))
    useless = harness.folder() / "useless.gguf"
    shape = Shape(layers=30, width=576, feed_forward=1536, heads=9, kv_heads=3, head_size=64)
    write_gguf(useless, "llama", shape=shape, vocabulary=draft, q8=True)
    for name, model, bots in (("A useless draft model", useless, 1), ("All slots busy", draft, 4)):
        with _running(harness, [["--draft-model", model], [_WITHOUT]]) as sides:
            yield _compare(harness, name, sides, bots).named(["Ours without"])


def _hybrid_with_head() -> Path:
    result = FOLDER / f"hybrid-with-head-{_NOISE}-Q4_K_M.gguf"
    if not result.exists():
        vocabulary = llama_cpp_source() / "models/ggml-vocab-qwen35.gguf"
        matrices = agreeing(_WIDE_HYBRID, _NOISE, four_bits=True)
        with replacing(result) as file:
            write_gguf(
                file, "qwen35", hybrid.template(), _WIDE_HYBRID, vocabulary, matrices=matrices
            )
    return result


@contextmanager
def _running(
    harness: Harness, ours: Sequence[Sequence[object]], peers: Sequence[Sequence[object]] = ()
) -> Iterator[tuple[AnyServer, ...]]:
    """A server for each list of flags."""
    servers = [harness.ours(2048, 4, *flags) for flags in ours]
    for server in servers:
        server.bot_settings = {"think": False}
    servers += [ChatServer(harness.peer, harness.gguf, 2048, 4, *flags) for flags in peers]
    with ExitStack() as running:
        yield tuple(map(running.enter_context, servers))


def _compare(
    harness: Harness,
    name: str,
    sides: tuple[AnyServer, ...],
    bots: int = 1,
    length: int = _REPLY,
    **fields: object,
) -> Result:
    """Each round has other questions. The time runs from the first text to the last."""
    questions = random.Random(name).sample(_QUESTIONS, len(_QUESTIONS))
    asked = dict.fromkeys(sides, 0)

    def speed(server: AnyServer, length: int = length) -> float:
        first, asked[server] = asked[server], asked[server] + bots
        queries = [questions[n % len(questions)] for n in range(first, first + bots)]

        def ask(query: str) -> Turn:
            return server.bot(_SYSTEM).say(query, length, **_DEFAULT_SAMPLING, **fields)

        with ThreadPoolExecutor(bots) as pool:
            turns = list(pool.map(ask, queries))
        seconds = max(turn.arrivals[-1] for turn in turns) - min(turn.arrivals[0] for turn in turns)
        return sum(turn.tokens - 1 for turn in turns) / seconds

    for server in sides:  # The first constraint of a process builds an index.
        speed(server, 8)
    return harness.measure(name, "tokens/s", sides, speed, harness.rounds)
