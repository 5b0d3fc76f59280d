"""Tiny random models and adapters, built without the network."""

import json
from functools import cache
from pathlib import Path

from tokenizers import Regex, Tokenizer, decoders, models, normalizers, processors, trainers
from tokenizers import pre_tokenizers as pre

from sessions.model_files.checkpoint.tokenizer_files import LLAMA3_WORDS, QWEN2_WORDS

CHATML = (
    "{% for message in messages %}"
    "{{ '<|im_start|>' + message['role'] + '\n' + message['content'] + '<|im_end|>\n' }}"
    "{% endfor %}"
    "{% if add_generation_prompt %}{{ '<|im_start|>assistant\n' }}{% endif %}"
)
PROJECTIONS = ["q_proj", "k_proj", "v_proj", "o_proj", "gate_proj", "up_proj", "down_proj"]

TEXT = """\
The user asks a question and the assistant answers it. The system says how they should talk.
Hello there, how are you today? I'm fine, thank you; it's a quiet morning and we're reading.
The quick brown fox jumps over the lazy dog, then the other dog runs into the green garden.
In 2024 there were 365 days or 366, and 1000 people counted 12345 stars in 10 nights.

1. First, boil the water.
2. Second, add the tea and wait  3 minutes.

def answer(question):
    if question:
        return "naïve café, Привет, 你好"
"""

# The start and the end token of each kind. All have ChatML's tokens too.
_SPECIAL_TOKENS = {
    "smollm": ("<|im_start|>", "<|im_end|>"),
    "gpt-2": ("<|endoftext|>", "<|endoftext|>"),
    "llama-bpe": ("<|begin_of_text|>", "<|eot_id|>"),
    "sentencepiece": ("<s>", "</s>"),
    "qwen2": ("<|endoftext|>", "<|im_end|>"),
}
TOKENIZERS = tuple(_SPECIAL_TOKENS)
_CLASSES = {"sentencepiece": "LlamaTokenizer", "qwen2": "Qwen2Tokenizer"}
_CHATML_TOKENS = ("<|im_start|>", "<|im_end|>")

# Options of `build_model` for the families that differ from Llama. SmolLM3 skips RoPE in layer 4.
QWEN2 = {"model_type": "qwen2", "tokenizer": "qwen2"}
QWEN3 = {"model_type": "qwen3", "tokenizer": "qwen2", "head_dim": 32}
SMOLLM3 = {
    "model_type": "smollm3",
    "tokenizer": "llama-bpe",
    "num_hidden_layers": 5,
    "pad_token_id": None,
}


def build_model(
    folder,
    tokenizer="smollm",
    chat_template=CHATML,
    *,
    seed=0,
    dtype="float32",
    model_type="llama",
    special_tokens=(),
    padding=0,
    shard_size="1GB",
    **config,
):
    """Save a checkpoint in `folder` and return that. `config` overrides the model's settings.

    "llama-bpe" and "sentencepiece" add a BOS, and the latter a leading space. `special_tokens`
    are further control tokens; `padding` is rows of the embedding table that have no token.
    """
    import torch
    from transformers import AutoConfig, AutoModelForCausalLM

    folder = Path(folder)
    built = build_tokenizer(folder, tokenizer, chat_template, special_tokens)
    bos, eos = map(built.token_to_id, _SPECIAL_TOKENS[tokenizer])
    settings = {
        "vocab_size": built.get_vocab_size() + padding,
        "hidden_size": 64,
        "intermediate_size": 128,
        "num_hidden_layers": 2,
        "num_attention_heads": 4,
        "num_key_value_heads": 2,
        "max_position_embeddings": 512,
        "initializer_range": 0.15,  # Large enough that attention depends on position.
        "bos_token_id": bos,
        "eos_token_id": eos,
    }
    with torch.random.fork_rng(), torch.no_grad():
        torch.manual_seed(seed)
        model = AutoModelForCausalLM.from_config(
            AutoConfig.for_model(model_type, **settings | config)
        )
        for weight in model.parameters():
            if weight.ndim == 1:  # Norms start as all ones, which would hide a mix-up.
                weight.uniform_(0.7, 1.3)
    model.to(getattr(torch, dtype)).save_pretrained(folder, max_shard_size=shard_size)
    return folder


def build_tokenizer(folder, kind="smollm", chat_template=CHATML, special_tokens=()):
    """Save a tokenizer's files in `folder`, and return the tokenizer."""
    bos, eos = _SPECIAL_TOKENS[kind]
    sentencepiece = kind == "sentencepiece"
    tokenizer = Tokenizer.from_str(_sentencepiece() if sentencepiece else _byte_level(kind))
    tokenizer.add_special_tokens([bos, eos, *_CHATML_TOKENS, *special_tokens])
    if kind in ("llama-bpe", "sentencepiece"):
        tokenizer.post_processor = processors.TemplateProcessing(
            single=f"{bos} $A", special_tokens=[(bos, tokenizer.token_to_id(bos))]
        )
    settings = {
        "tokenizer_class": _CLASSES.get(kind, "PreTrainedTokenizerFast"),
        "bos_token": bos,
        "eos_token": eos,
        "chat_template": chat_template,
    }
    folder.mkdir(parents=True, exist_ok=True)
    tokenizer.save(str(folder / "tokenizer.json"))
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))
    return tokenizer


def build_adapter(base_folder, folder, seed=0, *, strength=0.2, **lora_config):
    """Save a PEFT adapter for a checkpoint in `folder` and return that.

    `strength` is the spread of the B matrices, which PEFT would leave at zero.
    """
    import torch
    from peft import LoraConfig, get_peft_model
    from transformers import AutoModelForCausalLM

    settings = {"r": 4, "lora_alpha": 8, "target_modules": PROJECTIONS, "task_type": "CAUSAL_LM"}
    base = AutoModelForCausalLM.from_pretrained(base_folder, dtype="float32")
    with torch.random.fork_rng(), torch.no_grad():
        torch.manual_seed(seed)
        model = get_peft_model(base, LoraConfig(**settings | lora_config))
        for name, weight in model.named_parameters():
            if "lora_B" in name:
                weight.normal_(std=strength)
    model.save_pretrained(folder, save_embedding_layers=False)
    return Path(folder)


def edit_json(path, **changes):
    """Set keys of a JSON file. A value of `...` removes its key."""
    content = json.loads(path.read_bytes()) | changes
    path.write_text(json.dumps({key: value for key, value in content.items() if value is not ...}))


@cache
def _byte_level(kind):
    words = pre.ByteLevel(add_prefix_space=False, use_regex=kind in ("gpt-2", "smollm"))
    before = {
        "gpt-2": [],
        "smollm": [pre.Digits(individual_digits=True)],
        "llama-bpe": [pre.Split(Regex(LLAMA3_WORDS), "isolated")],
        "qwen2": [pre.Split(Regex(QWEN2_WORDS), "isolated")],
    }[kind]
    tokenizer = Tokenizer(models.BPE(ignore_merges=kind == "llama-bpe"))
    tokenizer.pre_tokenizer = pre.Sequence([*before, words]) if before else words
    if kind == "qwen2":
        tokenizer.normalizer = normalizers.NFC()
    tokenizer.decoder = decoders.ByteLevel()
    alphabet = pre.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(vocab_size=480, initial_alphabet=alphabet, show_progress=False)
    tokenizer.train_from_iterator([TEXT], trainer)
    return tokenizer.to_str()


@cache
def _sentencepiece():
    """Laid out as Llama 2's: every way to make a piece from two others is a merge."""
    learner = Tokenizer(models.BPE())
    learner.pre_tokenizer = pre.Metaspace()
    trainer = trainers.BpeTrainer(vocab_size=220, show_progress=False)
    learner.train_from_iterator(TEXT.splitlines(), trainer)
    learned = [*sorted(learner.get_vocab(), key=learner.token_to_id), "▁▁", "▁▁▁▁"]
    pieces = ["<unk>", "<s>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256)), *learned]
    ids = {piece: index for index, piece in enumerate(dict.fromkeys(pieces))}
    splits = ((piece[:at], piece[at:]) for piece in learned for at in range(1, len(piece)))
    merges = [(left, right) for left, right in splits if left in ids and right in ids]

    model = models.BPE(ids, merges, unk_token="<unk>", fuse_unk=True, byte_fallback=True)
    tokenizer = Tokenizer(model)
    tokenizer.add_special_tokens(["<unk>"])
    tokenizer.normalizer = normalizers.Sequence(
        [normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")]
    )
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()]
    tokenizer.decoder = decoders.Sequence([*steps, decoders.Strip(" ", left=1)])
    return tokenizer.to_str()
