"""Embedding models for the tests: a tiny BERT, and a GGUF writer for any BERT's weights."""

import json

import gguf
import numpy as np
from safetensors.numpy import load_file

MINILM = "sentence-transformers/all-MiniLM-L6-v2"
_LETTERS = "abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ0123456789"
VOCABULARY = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *".,!?:'", *_LETTERS]
VOCABULARY += [f"##{letter}" for letter in _LETTERS]
CLS, SEP = 2, 3
TINY_BERT = {
    "vocab_size": len(VOCABULARY),
    "hidden_size": 32,
    "intermediate_size": 64,
    "num_attention_heads": 2,
    "num_hidden_layers": 1,
    "max_position_embeddings": 64,
}


def write_tiny_gguf(path, pooling=gguf.PoolingType.MEAN, seed=0, labels=()):
    """A random BERT with a token for each letter. It needs neither torch nor a download."""
    width, inner = TINY_BERT["hidden_size"], TINY_BERT["intermediate_size"]
    tables = {"word": len(VOCABULARY), "position": 64, "token_type": 2}
    shapes = {f"embeddings.{name}_embeddings.weight": [n, width] for name, n in tables.items()}
    layers = {f"attention.self.{name}": [width, width] for name in ("query", "key", "value")}
    layers |= {"attention.output.dense": [width, width], "attention.output.LayerNorm": [width]}
    layers |= {"intermediate.dense": [inner, width], "output.dense": [width, inner]}
    layers = {f"encoder.layer.0.{name}": shape for name, shape in layers.items()}
    layers |= {"encoder.layer.0.output.LayerNorm": [width], "embeddings.LayerNorm": [width]}
    for name, shape in layers.items():
        shapes |= {f"{name}.weight": shape, f"{name}.bias": shape[:1]}
    chance = np.random.default_rng(seed)
    tensors = {
        name: 0.2 * chance.standard_normal(shape, np.float32) + name.endswith("Norm.weight")
        for name, shape in shapes.items()
    }
    return _write_bert(path, TINY_BERT, VOCABULARY, tensors, pooling, labels)


def convert_bert(folder, path, pooling=gguf.PoolingType.MEAN):
    """A checkpoint's weights as a GGUF file in float32."""
    config = json.loads((folder / "config.json").read_text())
    vocabulary = (folder / "vocab.txt").read_text().removesuffix("\n").split("\n")
    return _write_bert(path, config, vocabulary, load_file(folder / "model.safetensors"), pooling)


def _write_bert(path, config, vocabulary, tensors, pooling, labels=()):
    writer = gguf.GGUFWriter(path, "bert")
    writer.add_block_count(config["num_hidden_layers"])
    writer.add_context_length(config["max_position_embeddings"])
    writer.add_embedding_length(config["hidden_size"])
    writer.add_feed_forward_length(config["intermediate_size"])
    writer.add_head_count(config["num_attention_heads"])
    writer.add_layer_norm_eps(1e-12)
    writer.add_causal_attention(False)
    if pooling is not None:
        writer.add_pooling_type(pooling)
    if labels:
        writer.add_classifier_output_labels(labels)
    _add_tokenizer(writer, vocabulary)
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.BERT, config["num_hidden_layers"])
    for name, values in tensors.items():
        if not name.startswith(("pooler.", "embeddings.position_ids")):
            writer.add_tensor(names.get_name(name, (".weight", ".bias")), values)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


def _add_tokenizer(writer, vocabulary):
    """llama.cpp marks the start of a word, where WordPiece marks its continuation."""
    special = {"[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]"}
    marked = {token: token[2:] if token.startswith("##") else f"▁{token}" for token in vocabulary}
    kind = gguf.TokenType
    writer.add_tokenizer_model("bert")
    writer.add_token_type_count(2)
    writer.add_token_list([token if token in special else marked[token] for token in vocabulary])
    writer.add_token_types([int(kind.CONTROL if t in special else kind.NORMAL) for t in vocabulary])
    writer.add_bos_token_id(vocabulary.index("[CLS]"))
    writer.add_sep_token_id(vocabulary.index("[SEP]"))
    writer.add_unk_token_id(vocabulary.index("[UNK]"))
    writer.add_pad_token_id(vocabulary.index("[PAD]"))
    writer.add_mask_token_id(vocabulary.index("[MASK]"))
