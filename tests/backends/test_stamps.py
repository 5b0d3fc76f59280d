from sessions.backends.base import file_stamps, gguf_stamps


def test_a_split_model_changes_with_any_of_its_parts(tmp_path):
    first, second, whole = (
        tmp_path / f"a{n}.gguf" for n in ("-00001-of-00002", "-00002-of-00002", "")
    )
    for file in (first, second, whole):
        file.write_text("GGUF")
    before = gguf_stamps(first)
    second.write_text("GGUF, retrained")
    assert gguf_stamps(first) != before
    assert gguf_stamps(whole) == file_stamps([whole])  # So its saved KV caches stay valid.
