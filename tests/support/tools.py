"""Sample tools and calls, and what transformers renders for them."""

import json

from transformers.utils.chat_template_utils import render_jinja_template


def tool(name, optional=(), **properties):
    described = {key: {"description": "A value", **schema} for key, schema in properties.items()}
    required = [key for key in properties if key not in optional]
    parameters = {"type": "object", "properties": described, "required": required}
    function = {"name": name, "description": "A tool", "parameters": parameters}
    return {"type": "function", "function": function}


def called(finished):
    functions = (call["function"] for call in finished.tool_calls)
    return [(each["name"], json.loads(each["arguments"])) for each in functions]


def call_turn(calls, ids, text=""):
    """An assistant message for transformers. `calls` are pairs of a name and its arguments."""
    tool_calls = [
        {"id": id, "type": "function", "function": {"name": name, "arguments": arguments}}
        for id, (name, arguments) in zip(ids, calls, strict=False)
    ]
    return {"role": "assistant", "content": text, "tool_calls": tool_calls}


def reference_prompt(source, turns, tools, add_generation_prompt=True):
    if "missing a thinking field" in source:  # K2 Horizon's template refuses a reply without it.
        turns = [{"reasoning_content": ""} | turn for turn in turns]
    (text,), _ = render_jinja_template(
        [turns],
        tools,
        chat_template=source,
        add_generation_prompt=add_generation_prompt,
        bos_token="<s>",
        eos_token="</s>",
    )
    return text
