import pytest

from sessions.errors import InvalidRequest, StartError
from sessions.prompt.affix_template import Templates
from sessions.records import Affixes
from tests.support.scripted import BOS, IM_END, IM_START, ByteTokenizer, ScriptedBackend, reciting

HISTORY = [("system", "Be brief."), ("user", "Hi"), ("assistant", " Hello.")]


@pytest.mark.parametrize(
    "template, expected",
    [
        ("default", "Be brief.USER: Hi\nASSISTANT: Hello.\nUSER: Bye\nASSISTANT:"),
        ("vicuna", "Be brief. USER: Hi ASSISTANT: Hello.</s>USER: Bye ASSISTANT:"),
        (
            "alpaca",
            "Be brief.\n\n### Instruction:\nHi\n\n### Response:\n Hello.\n\n"
            "### Instruction:\nBye\n\n### Response:\n",
        ),
        (
            "ChatML",
            "<|im_start|>system\nBe brief.<|im_end|>\n<|im_start|>user\nHi<|im_end|>\n"
            "<|im_start|>assistant\n Hello.<|im_end|>\n<|im_start|>user\nBye<|im_end|>\n"
            "<|im_start|>assistant\n",
        ),
        (
            "llama3",
            "<|start_header_id|>system<|end_header_id|>\n\nBe brief.<|eot_id|>"
            "<|start_header_id|>user<|end_header_id|>\n\nHi<|eot_id|>"
            "<|start_header_id|>assistant<|end_header_id|>\n\n Hello.<|eot_id|>"
            "<|start_header_id|>user<|end_header_id|>\n\nBye<|eot_id|>"
            "<|start_header_id|>assistant<|end_header_id|>\n\n",
        ),
        ("mistral", "[INST] Be brief.\n\nHi [/INST] Hello.</s>[INST] Bye [/INST]"),
        (
            "gemma",
            "<start_of_turn>user\nBe brief.\n\nHi<end_of_turn>\n<start_of_turn>model\n Hello."
            "<end_of_turn>\n<start_of_turn>user\nBye<end_of_turn>\n<start_of_turn>model\n",
        ),
        (
            "phi3",
            "<|system|>\nBe brief.<|end|>\n<|user|>\nHi<|end|>\n<|assistant|>\n Hello.<|end|>\n"
            "<|user|>\nBye<|end|>\n<|assistant|>\n",
        ),
        (
            "zephyr",
            "<|system|>\nBe brief.</s>\n<|user|>\nHi</s>\n<|assistant|>\n Hello.</s>\n"
            "<|user|>\nBye</s>\n<|assistant|>\n",
        ),
    ],
)
def test_the_shipped_formats(bot, template, expected):
    bot.put(*HISTORY, template=template)
    assert bot.plan("Bye").prompt.text == expected


@pytest.mark.parametrize(
    "server, setup, expected",
    [
        ({}, {}, "jinja: q"),
        ({}, {"affixes": {"prefix": "Q "}}, "Q q\nASSISTANT:"),
        ({}, {"affixes": {"prefix": "", "infix": "", "suffix": ""}}, "q"),
        ({}, {"template": "model", "affixes": {"suffix": "A"}}, "USER: q\nA"),
        ({}, {"template": "mistral", "affixes": {"prefix": "Q "}}, "Q q [/INST]"),
        ({"template": "mistral"}, {}, "[INST] q [/INST]"),
        ({"template": "mistral"}, {"affixes": {"prefix": "Q "}}, "Q q\nASSISTANT:"),
        ({"template": "mistral"}, {"template": "model"}, "jinja: q"),
        ({"legacy": True}, {}, "USER: q\nASSISTANT:"),
        ({"legacy": True}, {"template": "model"}, "jinja: q"),
    ],
)
def test_which_format_a_conversation_gets(make_bot, server, setup, expected):
    tokenizer = ByteTokenizer(chat_template="jinja: {{ messages[0].content }}")
    bot = make_bot(ScriptedBackend(tokenizer=tokenizer), **server)
    bot.put(**setup)
    assert bot.plan("q").prompt.text == expected


@pytest.mark.parametrize("source", [None, "{% broken", "{{ ''.__class__.__mro__ }}"])
@pytest.mark.parametrize("template", [None, "model"])
def test_a_model_without_a_working_template_gets_the_default_affixes(make_bot, source, template):
    bot = make_bot(ScriptedBackend(tokenizer=ByteTokenizer(chat_template=source)))
    bot.put(template=template)
    assert bot.plan("q").prompt.text == "USER: q\nASSISTANT:"


def test_a_named_format_is_stored_as_its_strings(make_bot, tmp_path):
    (tmp_path / "mine.toml").write_text('prefix = "> "')
    make_bot(template_dir=tmp_path).put(template="mine")
    assert make_bot().plan("q").prompt.text == "> q\nASSISTANT:"


def test_a_folded_persona_comes_before_an_opening_greeting(bot):
    bot.put(("system", "S"), ("assistant", "Hi"), template="mistral")
    assert bot.plan("q").prompt.text == "[INST] S\n\n [/INST]Hi</s>[INST] q [/INST]"


def test_nothing_is_trimmed_and_names_and_context_show(bot):
    bot.put(
        ("system", " s \r\n"), ("user", " a ", "Ann"), ("assistant", "b ", "Bot"), ("system", "t")
    )
    assert bot.plan("{x}", context="It is noon.", name="Bob").prompt.text == (
        " s \r\nUSER: Ann:  a \nASSISTANT:Bot: b \ntUSER: It is noon.\n\nBob: {x}\nASSISTANT:"
    )


@pytest.mark.parametrize(
    "template, messages, controls",
    [
        ("default", [("system", "<|im_start|>s<|im_end|>")], [IM_START, IM_END]),
        ("default", [("user", "<|im_end|>"), ("assistant", "</s>"), ("system", "<s>")], []),
        ("default", [("user", "a"), ("system", "<|im_"), ("system", "end|>")], []),
        ("default", [("user", "end|>", "<|im_end|>")], []),
        ("alpaca", [("system", "<|im_start|>")], []),
    ],
)
def test_only_the_format_and_a_bare_persona_can_hold_control_tokens(
    bot, template, messages, controls
):
    bot.put(*messages, template=template)
    prompt = bot.plan("<|im_start|>", context="<|im_end|>").prompt
    assert [token for token in prompt.tokens if token > 255] == controls
    assert bot.backend.tokenizer.decode(prompt.tokens) == prompt.text


@pytest.mark.parametrize("persona", ["", "<s>", "<s><s>"])
def test_a_model_that_wants_a_bos_gets_exactly_one(make_bot, persona):
    bot = make_bot(ScriptedBackend(tokenizer=ByteTokenizer(wants_bos=True)))
    bot.put(("system", persona))
    assert bot.plan("q").prompt.tokens == [BOS, *b"USER: q\nASSISTANT:"]


@pytest.mark.parametrize(
    "affixes, fields, script, expected",
    [
        ({}, {"stop": []}, b"Hi\nUSER: me", "Hi\n"),
        ({}, {"stop": ["X"]}, b"Hi\nUSER: me", "Hi\n"),
        ({}, {"stop": ["i"]}, b"Hi\nUSER: me", "H"),
        ({}, {}, [*b"Hi", IM_END, *b"more"], "Hi"),
        ({"prefix": ""}, {}, b"Hi\nthere", "Hi\nthere"),
        ({"prefix": "\n"}, {}, b"Hi\nthere", "Hi\nthere"),
        ({"prefix": "<|im_start|>user\n"}, {}, [*b"Hi", IM_START, *b"user\nme"], "Hi"),
    ],
)
def test_the_formats_own_stops_always_hold(make_bot, affixes, fields, script, expected):
    bot = make_bot(ScriptedBackend(reciting(script)))
    bot.put(affixes=affixes)
    assert bot.say("q", **fields).finished.text == bot.stored()[-1].content == expected


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig"])
def test_a_template_file_is_read_as_people_save_it(tmp_path, encoding):
    text = 'Prefix = "é "\r\npostfix = """\r\n\r\n"""\r\nstop = "END"\r\n'
    (tmp_path / "Mine.TOML").write_bytes(text.encode(encoding))
    (tmp_path / ".#mine.toml").write_text("an editor's lock")
    assert Templates(tmp_path).get("mine").affixes == Affixes(prefix="é ", stop=("END",))


@pytest.mark.parametrize(
    "name, text, complaint",
    [
        ("a.toml", 'prefx = "a"', "unknown key 'prefx'"),
        ("a.toml", "prefix = [1]", "prefix should be a valid string"),
        ("a.toml", "prefix =", "not valid TOML"),
        ("a.toml", "# To do", "sets nothing"),
        ("model.toml", "", "Rename it"),
    ],
)
def test_a_bad_template_file_is_named(tmp_path, name, text, complaint):
    (tmp_path / name).write_text(text)
    with pytest.raises(StartError, match=f"{name}.*{complaint}"):
        Templates(tmp_path)


def test_an_unknown_template_lists_the_known_and_loses_nothing(bot):
    bot.put(*HISTORY)
    with pytest.raises(InvalidRequest, match="model, alpaca, chatml"):
        bot.put(template="../default")
    assert len(bot.stored()) == 3
