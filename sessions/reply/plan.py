"""What a reply is generated from."""

from collections.abc import Sequence
from dataclasses import dataclass

from sessions.engine.base import CacheOwner, ModelInfo
from sessions.engine.constraints.compile_queues import compiling_for
from sessions.engine.held import NOTHING, Held
from sessions.params.sampling import SamplingParams
from sessions.prompt.builder import ChatPrompt, PromptBuilder
from sessions.prompt.context_window import Prompt
from sessions.provenance import Origin
from sessions.records import Format
from sessions.reply.params import ParamResolver, compile_constraints


@dataclass(frozen=True)
class Profile:
    """What a load tells of a chat model. It outlives an unload, as it needs no weights."""

    name: str
    prompts: PromptBuilder
    params: ParamResolver
    format: Format
    """The prompt format of a request that belongs to no conversation."""
    max_logprobs: int

    @property
    def info(self) -> ModelInfo:
        return self.prompts.model


@dataclass(frozen=True)
class Plan:
    profile: Profile
    prompt: ChatPrompt | Sequence[Prompt]
    """Rendered messages, or raw prompts, each of which gets `n` completions."""
    params: SamplingParams
    cache_owner: CacheOwner
    origin: Origin | None = None
    """Given for a reply that is stored, which then gets its provenance."""
    revision: str = ""
    """See `Request.revision`."""
    held: Held = NOTHING

    @property
    def prompts(self) -> Sequence[Prompt]:
        return [self.prompt.prompt] if isinstance(self.prompt, ChatPrompt) else self.prompt

    def compile(self) -> None:
        """Compile the grammars, or raise. This can take seconds, so hold no transaction."""
        with compiling_for(self.cache_owner.lane):
            compile_constraints(self.params)
            if isinstance(self.prompt, ChatPrompt):
                self.prompt.tool_options.compile()
