"""What a stored OpenAI response says of the prompt that it answered."""

from sessions.records import Json


def instructions_of(body: Json) -> str:
    """An imported response can have any shape."""
    instructions = body.get("instructions")
    return instructions if isinstance(instructions, str) else ""


def tools_of(body: Json) -> list[Json] | None:
    """The tools that the prompt showed. None if the request left that to its conversation."""
    tools = body.get("tools")
    if not (tools and isinstance(tools, list)):
        return None
    functions = (
        {name: value for name, value in tool.items() if value and name != "type"}
        for tool in tools
        if isinstance(tool, dict) and tool.get("name")
    )
    return [{"type": "function", "function": function} for function in functions]
