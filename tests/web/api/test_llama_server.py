"""The same requests to this service and to a real llama-server, on one GGUF file."""

import math

import pytest

from sessions.backends.convert import checkpoint_to_gguf
from tests.support.llama_server import LlamaServer
from tests.support.server import Server, events
from tests.support.tiny import build_model

CONTEXT = 256
NEAR_TIE = 0.05  # The two are other builds of llama.cpp.
FRANCE = "The capital of France is"
FRANCE_IDS = [504, 3575, 282, 4649, 314]
PARIS, END = 7042, 2
GREEDY = {"prompt": FRANCE, "temperature": 0, "n_predict": 4, "return_tokens": True}
WEBUI = {  # What text-generation-webui sends with every completion.
    **{"prompt": FRANCE_IDS, "temperature": 0.7, "dynatemp_range": 0, "dynatemp_exponent": 1},
    **{"top_k": 20, "top_p": 0.9, "min_p": 0, "tfs_z": 1, "typical_p": 1, "repeat_penalty": 1.15},
    **{"repeat_last_n": 1024, "presence_penalty": 0, "frequency_penalty": 0, "dry_multiplier": 0},
    **{"dry_base": 1.75, "dry_allowed_length": 2, "dry_penalty_last_n": 1024, "grammar": ""},
    **{"dry_sequence_breakers": ["\n", ":", '"', "*"], "xtc_probability": 0, "xtc_threshold": 0.1},
    **{"mirostat": 0, "mirostat_tau": 5, "mirostat_eta": 0.1, "seed": -1, "ignore_eos": False},
}
ORDER = ["penalties", "dry", "temperature", "top_k", "top_p", "typ_p", "min_p", "xtc"]
OWN_VALUES = ("model", "id_slot", "generation_settings", "timings", "completion_probabilities")


@pytest.fixture(scope="module")
def both(tmp_path_factory, checkpoint, cache_dir):
    # At Q8_0, the rounding of activations alone moves this small model's logprobs by 0.3.
    gguf_file = checkpoint_to_gguf(checkpoint, cache_dir, "f16")
    folder = tmp_path_factory.mktemp("both")
    with (
        LlamaServer(folder / "peer", gguf_file, context=CONTEXT, slots=2) as peer,
        Server(folder / "ours", "-m", gguf_file, "-c", CONTEXT, "--cache-dir", cache_dir) as ours,
    ):
        yield ours, peer


def post(both, path, body, status=200):
    responses = [server.http.post(path, json=body) for server in both]
    assert [r.status_code for r in responses] == [status] * len(both), [r.text for r in responses]
    return [response.json() for response in responses]


def stream(both, body):
    body = body | {"stream": True}
    return [list(events(server.http.post("/completion", json=body))) for server in both]


def assert_alike(ours, theirs):
    assert ours.keys() - {"timings"} == theirs.keys() - {"timings"}
    assert {k: v for k, v in ours.items() if k not in OWN_VALUES} == {
        k: v for k, v in theirs.items() if k not in OWN_VALUES
    }
    if ours["stop"]:
        assert ours["timings"].keys() == theirs["timings"].keys()
    scored = (reply.get("completion_probabilities", []) for reply in (ours, theirs))
    for one, other in zip(*scored, strict=True):
        assert one.keys() == other.keys()
        assert (one["id"], one["bytes"]) == (other["id"], other["bytes"])


def assert_same_chances(ours, theirs):
    """Compares the likeliest, as the tail's order hangs on near ties."""

    def logprobs(entries):
        return {e["id"]: e["logprob"] if "logprob" in e else math.log(e["prob"]) for e in entries}

    assert ours[0].keys() == theirs[0].keys()
    for id, logprob in logprobs(theirs[:3]).items():
        assert logprobs(ours)[id] == pytest.approx(logprob, abs=NEAR_TIE)


def test_what_a_client_reads_of_the_model(both):
    ours, theirs = (server.get("/v1/models")["data"][0]["meta"] for server in both)
    assert "n_vocab" in ours and ours.items() <= theirs.items()
    ours, theirs = (server.get("/props") for server in both)
    assert ours.keys() <= theirs.keys()
    for name in ("bos_token", "eos_token", "chat_template"):
        assert ours[name] == theirs[name]


def test_the_defaults_are_its_own(both):
    ours, theirs = (s.get("/props")["default_generation_settings"] for s in both)
    assert ours["n_ctx"] == theirs["n_ctx"]
    ours, theirs = ours["params"], theirs["params"]
    assert [name for name in ours["samplers"] if name not in ("tfs_z", "top_a")] == theirs[
        "samplers"
    ]
    # Its releases disagree on these two.
    shared = (ours.keys() & theirs.keys()) - {"samplers", "dry_penalty_last_n", "stream"}
    assert shared >= WEBUI.keys() - {
        *("prompt", "tfs_z", "grammar", "dry_penalty_last_n", "dry_sequence_breakers")
    }
    assert {name: ours[name] for name in shared} == pytest.approx({n: theirs[n] for n in shared})


@pytest.mark.parametrize(
    "content", ["", " Hi  there\r\n12345 猫 🙂", "<|im_start|>user\nHi<|im_end|>", ["a", 5, " b"]]
)
@pytest.mark.parametrize(
    "options", [{}, {"add_special": True}, {"parse_special": False}, {"with_pieces": True}]
)
def test_tokenize(both, content, options):
    ours, theirs = post(both, "/tokenize", {"content": content, **options})
    assert ours == theirs


@pytest.mark.parametrize("tokens", [[], FRANCE_IDS, [1, 504, END], [504, 160]])
def test_detokenize(both, tokens):
    ours, theirs = post(both, "/detokenize", {"tokens": tokens})
    assert ours == theirs


COUNTING = {"prompt": "1, 2, 3, 4, 5, 6,"}
ECHOING = {"prompt": "red cat red cat red cat red cat red cat red", "n_predict": 1}
CASES = {
    "text": COUNTING,
    "ids": {"prompt": FRANCE_IDS, "n_predict": 1},
    "mix": {"prompt": ["The capital", *FRANCE_IDS[2:4], " is"], "n_predict": 1},
    "a list of one prompt": {"prompt": [FRANCE_IDS], "n_predict": 1},
    "n_predict 0": {"n_predict": 0},
    "stop": COUNTING | {"stop": [","], "n_probs": 1},
    "end token": {"logit_bias": [[END, 100]], "n_probs": 1},
    "banned token": {"logit_bias": [[PARIS, False]], "n_predict": 1},
    "logprobs for n_probs": COUNTING | {"logprobs": 2},
    "top_p 0": COUNTING | {"temperature": 50, "top_p": 0, "top_k": -5},
    "temperature last": COUNTING | {"temperature": 50, "min_p": 0.9},
    "unknown sampler": COUNTING | {"temperature": 50, "top_k": 1, "samplers": ["new", "top_k"]},
    "samplers as letters": COUNTING | {"temperature": 50, "top_k": 1, "samplers": "kt"},
    "below their ranges": COUNTING | {"temperature": -1, "dry_base": 0},
    "repeat_last_n 0": ECHOING | {"repeat_last_n": 0, "repeat_penalty": 9, "presence_penalty": 50},
    "context filled": {"prompt": "1, 2, 3, " * 28, "n_predict": -1},
}


@pytest.mark.parametrize("case", CASES)
def test_greedy_replies_are_alike(both, case):
    assert_alike(*post(both, "/completion", GREEDY | CASES[case]))


@pytest.mark.parametrize("case", ["text", "n_predict 0", "stop", "end token"])
def test_greedy_streams_are_alike(both, case):
    for ours, theirs in zip(*stream(both, GREEDY | CASES[case]), strict=True):
        if not ours["content"]:  # It gives a stop's token no bytes.
            ours["completion_probabilities"] = theirs["completion_probabilities"] = []
        assert_alike(ours, theirs)


@pytest.mark.parametrize("last_n, repeats", [(1, True), (2, False), (-1, False)])
def test_the_presence_penalty_covers_the_end_of_the_prompt(both, last_n, repeats):
    body = GREEDY | ECHOING | {"presence_penalty": 50}
    # -1 means the whole context, which newer builds of llama-server take only as a length.
    for server, window in zip(both, (last_n, CONTEXT if last_n == -1 else last_n), strict=True):
        [reply] = post([server], "/completion", body | {"repeat_last_n": window})
        assert (reply["content"] == " cat") == repeats


def test_a_grammar(both):
    body = GREEDY | {"grammar": 'root ::= " Rome" | " Oslo!"', "n_predict": 16}
    ours, theirs = post(both, "/completion", body)
    assert (ours["content"], ours["stop_type"]) == (theirs["content"], theirs["stop_type"])


def test_several_completions(both):
    body = GREEDY | COUNTING | {"n_cmpl": 2}
    for ours, theirs in zip(*post(both, "/completion", body), strict=True):
        assert_alike(ours, theirs)
    ours, theirs = (
        sorted((e["index"], e["tokens_predicted"], e["stop"], e["content"]) for e in sent)
        for sent in stream(both, body)
    )
    assert ours == theirs


def test_text_generation_webui_streams(both):
    body = WEBUI | {"n_predict": 3, "samplers": ORDER, "logit_bias": [[END, False]]}
    for *parts, last in stream(both, body):
        assert "".join(part["content"] for part in parts) and not any(p["stop"] for p in parts)
        assert (last["stop"], last["content"], last["tokens_predicted"]) == (True, "", 3)


@pytest.mark.parametrize("after, top", [(False, "top_logprobs"), (True, "top_probs")])
def test_text_generation_webui_reads_the_next_tokens_chances(both, after, top):
    body = {"n_predict": 0, "n_probs": 128, "logprobs": True, "post_sampling_probs": after}
    replies = post(both, "/completion", WEBUI | body | {"top_k": 4, "top_p": 1})
    ours, theirs = (reply["completion_probabilities"][0][top] for reply in replies)
    assert len(ours) == len(theirs) == (4 if after else 128)
    assert_same_chances(ours, theirs)


@pytest.mark.parametrize("body", [{"prompt": "a " * 300}, {"prompt": [10**6]}])
def test_errors_are_alike(both, body):
    ours, theirs = (reply["error"] for reply in post(both, "/completion", body, 400))
    assert ours.pop("message") and theirs.pop("message")
    assert ours == theirs


@pytest.mark.slow
def test_bos_and_the_leading_space_of_a_sentencepiece_model(tmp_path):
    gguf = checkpoint_to_gguf(build_model(tmp_path / "model", "sentencepiece"), tmp_path, "f16")
    with (
        LlamaServer(tmp_path / "peer", gguf) as peer,
        Server(tmp_path / "ours", "-m", gguf, "-c", CONTEXT) as server,
    ):
        both = server, peer
        for prompt in ["The user", [300, 301], ["The", 300, "user"], [300, "user"], ""]:
            body = {"prompt": prompt, "n_predict": 1, "logit_bias": [[300, 100]]}
            ours, theirs = post(both, "/completion", body)
            for name in ("prompt", "tokens_evaluated", "content"):
                assert ours[name] == theirs[name]
            for add in (True, False):
                ours, theirs = post(both, "/tokenize", {"content": prompt, "add_special": add})
                assert ours == theirs
            ours, theirs = post(both, "/detokenize", ours)
            assert ours == theirs
        [encoded] = server.http.post("/api/v1/encode", json={"text": "The user"}).json()["results"]
        decoded = server.http.post("/api/v1/decode", json=encoded).json()
        assert decoded == {"results": [{"ids": "The user"}]}
