import gguf
import numpy as np
import pytest
from safetensors.numpy import load_file

from sessions.backends.convert import checkpoint_to_gguf
from sessions.backends.loader import load_backend
from sessions.config.settings import ModelSettings
from sessions.errors import StartError
from tests.support.logits import ROUNDING, TOKENS, gap, run


def load(model, cache_dir, **settings):
    return load_backend(
        ModelSettings(model=str(model), cache_dir=cache_dir, convert_to="f16", **settings)
    )


@pytest.mark.parametrize(
    "change, tolerance",
    [
        ({"mmap": False, "mlock": True, "kv_offload": False, "device": "cpu"}, ROUNDING),
        ({"threads": 1, "batch_threads": 2, "batch_size": 280, "slots": 1}, ROUNDING),
        ({"gpu_layers": 1, "tensor_split": (3, 1), "row_split": True}, ROUNDING),
        ({"cache_type": "f32"}, ROUNDING),
        ({"cache_type": "q8_0"}, 5 * ROUNDING),
    ],
)
def test_runtime_flags_leave_the_logits_alone(tiny, cache_dir, oracle, change, tolerance):
    backend = load(tiny("llama"), cache_dir, **change)
    assert gap(run(backend, 0, TOKENS), oracle(tiny("llama"), TOKENS)) < tolerance


def test_a_gguf_file_of_an_architecture_that_the_converter_does_not_write(
    tiny, cache_dir, oracle, tmp_path
):
    folder, path = tiny("gpt2"), tmp_path / "gpt2.gguf"
    writer = gguf.GGUFWriter(path, "gpt2")
    writer.add_context_length(300)
    writer.add_embedding_length(64)
    writer.add_feed_forward_length(256)
    writer.add_block_count(2)
    writer.add_head_count(4)
    writer.add_layer_norm_eps(1e-5)
    donor = gguf.GGUFReader(checkpoint_to_gguf(tiny("llama"), cache_dir, "f16"))
    weights, names = (
        load_file(folder / "model.safetensors"),
        gguf.get_tensor_name_map(gguf.MODEL_ARCH.GPT2, 2),
    )
    size = len(weights["wte.weight"])
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("gpt-2")
    writer.add_token_list([*donor.fields["tokenizer.ggml.tokens"].contents(), "a b"][:size])
    writer.add_token_merges(donor.fields["tokenizer.ggml.merges"].contents())
    for name, tensor in weights.items():
        matrix = np.ascontiguousarray(tensor.T) if ".c_" in name else tensor
        writer.add_tensor(names.get_name(name, try_suffixes=(".weight", ".bias")), matrix)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    backend = load(path, cache_dir)
    assert (backend.context, backend.tokenizer.chat_template) == (300, None)
    assert gap(run(backend, 0, TOKENS), oracle(folder, TOKENS)) < ROUNDING
    with pytest.raises(StartError, match="only 300 positions"):
        load(path, cache_dir, length=301)
