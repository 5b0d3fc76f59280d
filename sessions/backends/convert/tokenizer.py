"""A checkpoint's tokenizer, special tokens and chat templates as GGUF metadata."""

import json
from pathlib import Path
from typing import Any

from gguf import TokenType
from tokenizers import AddedToken, Tokenizer

from sessions.backends.convert import pipelines
from sessions.backends.convert.source import Broken, Json, NotListed, read_json, read_text
from sessions.backends.convert.writer import Metadata
from sessions.backends.llama.vocabulary import END_TOKENS_KEY, HAS_BOS_KEY

# transformers' classes that add no rules of their own, with the special tokens that they assume.
_CLASSES: dict[str, Json] = {
    "PreTrainedTokenizer": {},
    "TokenizersBackend": {},
    "LlamaTokenizer": {"bos_token": "<s>", "eos_token": "</s>", "unk_token": "<unk>"},
    "GPT2Tokenizer": dict.fromkeys(["bos_token", "eos_token", "unk_token"], "<|endoftext|>"),
}
_TOKEN_TRAITS = ("single_word", "lstrip", "rstrip", "normalized", "special")
_BYTE_TOKENS = frozenset(f"<0x{byte:02X}>" for byte in range(256))
_NEVER_MERGED = -1e9


class SourceTokenizer:
    def __init__(self, folder: Path, config: Json, size: int) -> None:
        """`size` is the number of rows in the embedding table."""
        if not (folder / "tokenizer.json").exists():
            raise NotListed("it has no tokenizer.json")
        spec = read_json(folder / "tokenizer.json")
        self._settings = settings = _settings(folder, config, spec)
        if settings["tokenizer_class"] == "LlamaTokenizer":
            spec = pipelines.as_llama_tokenizer(spec, settings)
        self.metadata = pipelines.recognise(spec)
        self.reference = _reference(spec, settings)
        """The tokenizer that the result must agree with."""

        sentencepiece = self.metadata["tokenizer.ggml.model"] == "llama"
        tokens, types = self._table(size, sentencepiece)
        self.metadata |= {"tokenizer.ggml.tokens": tokens, "tokenizer.ggml.token_type": types}
        merges = [m.split(" ") if isinstance(m, str) else m for m in spec["model"]["merges"]]
        if sentencepiece:
            self.metadata["tokenizer.ggml.scores"] = _scores(tokens, merges)
        else:
            self.metadata["tokenizer.ggml.merges"] = [" ".join(pair) for pair in merges]
        generation = read_json(folder / "generation_config.json", optional=True)
        self.metadata |= self._ends(generation, config, size) | self._start()
        self.metadata |= _chat_template(folder, settings)
        if (unknown := self._special("unk_token")) is not None:
            self.metadata["tokenizer.ggml.unknown_token_id"] = unknown

    def _special(self, role: str) -> int | None:
        token = self._settings.get(role)
        return self.reference.token_to_id(_text(token)) if token else None

    def _table(self, size: int, sentencepiece: bool) -> tuple[list[str], list[int]]:
        ids = self.reference.get_vocab()
        texts = {token: text for text, token in ids.items()}
        if max(texts) >= size:
            raise NotListed(f"its tokenizer has the id {max(texts)}, and the model {size} tokens")
        if len(texts) != len(ids) or any("\0" in text for text in ids):
            raise NotListed("its tokenizer has tokens that share an id or hold a null character")
        if sentencepiece and not ids.keys() >= _BYTE_TOKENS:
            raise NotListed("its tokenizer lacks some of the 256 byte tokens")
        added = self.reference.get_added_tokens_decoder()

        def kind(token: int) -> TokenType:
            if token not in texts:
                return TokenType.UNUSED
            if sentencepiece and texts[token] in _BYTE_TOKENS:
                return TokenType.BYTE
            if token in added:
                return TokenType.CONTROL if added[token].special else TokenType.USER_DEFINED
            return TokenType.NORMAL

        tokens = [texts.get(token, f"[padding row {token}]") for token in range(size)]
        if len(set(tokens)) != size:  # llama.cpp would abort.
            raise NotListed("its tokenizer has two tokens with the same text")
        return tokens, [int(kind(token)) for token in range(size)]

    def _start(self) -> Metadata:
        """transformers adds what the post-processor adds, whatever add_bos_token says."""
        bos = self._special("bos_token")
        sample = self.reference.encode("a")
        before = sample.ids[: [*sample.sequence_ids, 0].index(0)]
        if before not in ([], [bos]):
            raise NotListed("its tokenizer starts each text with something other than its BOS")
        return {
            "tokenizer.ggml.add_bos_token": bool(before),
            "tokenizer.ggml.add_eos_token": False,  # A prompt is there to be continued.
            **({HAS_BOS_KEY: False} if bos is None else {"tokenizer.ggml.bos_token_id": bos}),
        }

    def _ends(self, generation: Json, config: Json, size: int) -> Metadata:
        stated = generation.get("eos_token_id", config.get("eos_token_id"))
        ends = [self._special("eos_token"), *(stated if isinstance(stated, list) else [stated])]
        ends = [end for end in dict.fromkeys(ends) if type(end) is int and 0 <= end < size]
        if not ends:
            raise NotListed("it names no end token")
        # GGUF has three keys for end tokens. Other programs see those; ours has them all.
        keys = (f"tokenizer.ggml.{role}_token_id" for role in ("eos", "eot", "eom"))
        return dict(zip(keys, ends, strict=False)) | {END_TOKENS_KEY: " ".join(map(str, ends))}


def _settings(folder: Path, config: Json, spec: Json) -> Json:
    """tokenizer_config.json, with the older files and the class's defaults folded in."""
    settings = read_json(folder / "tokenizer_config.json", optional=True)
    if "added_tokens_decoder" not in settings:
        settings |= read_json(folder / "special_tokens_map.json", optional=True)
        added = read_json(folder / "added_tokens.json", optional=True)
        settings["added_tokens_decoder"] = {i: {"content": text} for text, i in added.items()}
    name = settings.get("tokenizer_class") or config.get("tokenizer_class") or "TokenizersBackend"
    name = name.removesuffix("Fast")
    if settings.get("auto_map"):
        raise NotListed("its tokenizer brings its own code (auto_map)")
    if name not in _CLASSES:
        raise NotListed(f"its tokenizer class is {name}")
    misnamed = name == "LlamaTokenizer" and not spec["model"].get("byte_fallback")
    if misnamed or config.get("model_type") == "mistral":
        name = "TokenizersBackend"  # As AutoTokenizer, which then takes tokenizer.json as it is.
    if settings.get("split_special_tokens"):
        raise NotListed("its tokenizer uses split_special_tokens")
    if name == "GPT2Tokenizer" and settings.get("add_prefix_space"):
        raise NotListed("its byte-level tokenizer uses add_prefix_space")
    return _CLASSES[name] | settings | {"tokenizer_class": name}


def _reference(spec: Json, settings: Json) -> Tokenizer:
    try:
        tokenizer = Tokenizer.from_str(json.dumps(spec | {"padding": None, "truncation": None}))
    except Exception as error:  # The library raises nothing narrower.
        raise Broken(f"tokenizer.json is not a tokenizer ({error})") from error
    declared = sorted(settings["added_tokens_decoder"].items(), key=lambda item: int(item[0]))
    tokenizer.add_tokens(
        [
            AddedToken(token["content"], **{t: token[t] for t in _TOKEN_TRAITS if t in token})
            for _, token in declared
            # Without traits it is from added_tokens.json, over which tokenizer.json has its say.
            if len(token) > 1 or tokenizer.token_to_id(token["content"]) is None
        ]
    )
    named = [
        v for key, v in settings.items() if key.endswith("_token") and isinstance(v, str | dict)
    ]
    extra = settings.get("extra_special_tokens") or settings.get("additional_special_tokens") or []
    named += extra.values() if isinstance(extra, dict) else extra
    known = {token.content for token in tokenizer.get_added_tokens_decoder().values()}
    tokenizer.add_special_tokens([text for text in map(_text, named) if text and text not in known])
    return tokenizer


def _text(token: Any) -> str:
    return str(token["content"] if isinstance(token, dict) else token)


def _scores(tokens: list[str], merges: list[list[str]]) -> list[float]:
    """llama.cpp joins the pair that makes the best-scored token, so an early merge scores high."""
    scores: dict[str, float] = {}
    for rank, pair in enumerate(merges):
        scores.setdefault("".join(pair), -float(rank))
    return [scores.get(token, _NEVER_MERGED) for token in tokens]


def _chat_template(folder: Path, settings: Json) -> Metadata:
    """The template that transformers uses when none is named."""
    if (file := folder / "chat_template.jinja").exists():
        template: Any = read_text(file)
    else:
        template = settings.get("chat_template")
    if isinstance(template, list):
        template = {entry["name"]: entry["template"] for entry in template}
    if isinstance(template, dict):
        template = template.get("default")
    if not isinstance(template, str | None):
        raise Broken("its chat_template is not text")
    return {"tokenizer.chat_template": template} if template else {}
