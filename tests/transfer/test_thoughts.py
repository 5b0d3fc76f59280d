"""Thoughts that a chat program has left in a reply's text."""

import pytest

from tests.support.chat_files import lines, open_webui, sharegpt, tavern_line

ANALYSIS = "<|channel|>analysis<|message|>"
NEXT = "<|end|><|start|>assistant"
FINAL = "<|channel|>final<|message|>"


@pytest.fixture
def split(read):
    """The reply's thought and text from text-generation-webui, and from the other kinds."""

    def split(reply):
        records = lines(
            {"internal": [["", reply]]},
            open_webui({"role": "assistant", "content": reply}),
            tavern_line("Cook", reply),
            sharegpt(("gpt", reply), tools="[]"),
        )
        found, _ = read(records.encode())
        own, *others = ((each.messages[0].reasoning, each.messages[0].content) for each in found)
        [alike] = set(others)
        return own, alike

    return split


@pytest.mark.parametrize(
    "reply, thought, answer",
    [
        pytest.param("Hm\n</think>\n\nStew.", "Hm", "Stew.", id="opened-by-the-prompt"),
        pytest.param("<think>Hm", "Hm", "", id="stopped"),
        pytest.param("<|channel>thought\nHm\n<channel|>Stew.", "Hm", "Stew.", id="gemma"),
        pytest.param("<|channel>thought\n<channel|>Stew.", None, "Stew.", id="gemma-empty"),
        pytest.param("thought\nHm<channel|>Stew.", "Hm", "Stew.", id="gemma-after-a-tool"),
        pytest.param(f"{ANALYSIS}Hm{NEXT}{FINAL}Stew.<|end|>", "Hm", "Stew.", id="gpt-oss"),
        pytest.param(f"{ANALYSIS}Hm{FINAL}Stew.<|return|>", "Hm", "Stew.", id="gpt-oss-no-end"),
        pytest.param(f"{ANALYSIS}Hm<|end|>Stew.", "Hm", "Stew.", id="gpt-oss-no-final"),
        pytest.param(f"{ANALYSIS}Hm{NEXT}", "Hm", "", id="gpt-oss-stopped"),
        pytest.param(f"<|start|>assistant{FINAL}Stew.", None, "Stew.", id="gpt-oss-no-thought"),
        pytest.param(
            f"{ANALYSIS}Hm{NEXT}<|channel|>commentary<|message|>So{NEXT}{FINAL}Stew.",
            "Hm\n\nSo",
            "Stew.",
            id="gpt-oss-commentary",
        ),
        pytest.param(
            "<|think|>Hm<|end|><|begin|>assistant<|content|>Stew.", "Hm", "Stew.", id="solar"
        ),
        pytest.param("<seed:think>Hm</seed:think>Stew.", "Hm", "Stew.", id="seed"),
    ],
)
def test_a_thought_becomes_reasoning(split, reply, thought, answer):
    assert split(reply) == ((thought, answer),) * 2


@pytest.mark.parametrize("markup", ["</think>", "<channel|>", NEXT + FINAL])
def test_only_text_generation_webui_takes_any_closing_tag_for_one(split, markup):
    assert split(f"Hm{markup}Stew.") == (("Hm", "Stew."), (None, f"Hm{markup}Stew."))


@pytest.mark.parametrize(
    "reply", ["thought\nis free", "[THINK] she did", "So:\n<think>\na\n</think>\nb", "a<|end|>b"]
)
def test_what_only_looks_like_a_thought_stays_text(split, reply):
    assert split(reply) == ((None, reply),) * 2
