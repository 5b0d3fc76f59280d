"""The `memory` object, which a conversation and the server's settings can both give."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Annotated, Any

from pydantic import Field

from sessions.params.validation import Fields, Integer

# Asked for a summary in so many words, a small model retells the first lines and forgets the rest.
SUMMARY_INSTRUCTION = (
    "List the lasting personal facts in this chat, such as family, pets, health, home, work and "
    "belongings. Write each in the third person, with the name of its speaker. Leave out "
    "questions, opinions and small talk."
)

_RECALL_ACROSS_ROOMS = 256
_Tokens = Annotated[Integer, Field(ge=0, le=2**24)]


class MemoryFields(Fields):
    """How much of the context goes to older messages and to documents."""

    recall: _Tokens = Field(0, description="Tokens for recalled messages in each turn. 0: off.")
    summary: _Tokens = Field(0, description="Tokens for the rolling summary. 0: off.")
    documents: _Tokens = Field(0, description="Tokens for passages of the bot's documents.")
    across_rooms: bool = Field(
        False, description="Also recall what the speaker said in the bot's shared rooms."
    )
    instruction: str = Field(
        "", max_length=4000, description='Asks the model for the summary. "": the default.'
    )

    def given(self) -> dict[str, Any]:
        """The fields that this layer sets, in the form in which they are stored."""
        return self.model_dump(include=self.model_fields_set & MemoryFields.model_fields.keys())


@dataclass(frozen=True)
class Memory:
    """The memory settings that are in force. Its fields are the keys of `MemoryFields.given`."""

    recall: int = 0
    summary: int = 0
    documents: int = 384
    across_rooms: bool = False
    instruction: str = SUMMARY_INSTRUCTION

    def overridden_by(self, layer: Mapping[str, Any]) -> "Memory":
        instruction = layer.get("instruction", "").strip() or self.instruction
        implied = (
            {"recall": self.recall or _RECALL_ACROSS_ROOMS} if layer.get("across_rooms") else {}
        )
        return replace(self, **{**implied, **layer, "instruction": instruction})
