"""Real chat templates, each with a small tokenizer that has the template's special tokens."""

import re

from sessions.tokenizer import THINK_TAGS, AddedToken, Tokenizer

_SPECIAL = re.compile(
    r"<[|｜][^<>\s'\"]+>|<[\w]+\|>|</?(?:seed|mm):\w+>|\[/?[A-Z_]{4,}\]|</?s>|<SPECIAL_\d+>"
)
_END_TOKENS = (
    *("</s>", "<|im_end|>", "<|return|>", "<|call|>", "<turn|>", "<|tool_response>"),
    *("<｜end▁of▁sentence｜>", "<|eot_id|>", "<|eot|>", "<|user|>", "<|observation|>"),
    *("<seed:eos>", "<|END_OF_TURN_TOKEN|>", "<|end_of_text|>"),
)


class TemplateTokenizer(Tokenizer):
    """A token for each byte, then a control token for each special tag in `chat_template`."""

    def __init__(self, chat_template):
        special = list(dict.fromkeys(["<s>", "</s>", *_SPECIAL.findall(chat_template)]))
        special += THINK_TAGS if THINK_TAGS[1] in chat_template else ()
        added = [
            AddedToken(256 + n, text, control=text not in THINK_TAGS)
            for n, text in enumerate(special)
        ]
        super().__init__(
            pieces=[*(bytes([byte]) for byte in range(256)), *map(str.encode, special)],
            added=added,
            end_tokens=[token.id for token in added if token.text in _END_TOKENS],
            bos=256,
            eos=257,
            wants_bos=False,
            chat_template=chat_template,
            trained_context=32768,
        )

    def _tokenize(self, text, place):
        return list(text.encode())


def replying(tokenizer, *scripts):
    """A model that follows the first script that begins with the text after the last `¶`.

    Tests end their query with `¶`, so a script starts with the template's generation prompt.
    Off all scripts, the model ends its reply.
    """
    encoded = [tokenizer.encode(script) for script in scripts]
    query_end = tokenizer.encode("¶")[-1]

    def model(tokens, adapter):
        start = max(at for at, token in enumerate(tokens) if token == query_end) + 1
        said = tokens[start:]
        following = (s[len(said)] for s in encoded if len(s) > len(said) and s[: len(said)] == said)
        return next(following, tokenizer.eos)

    return model
