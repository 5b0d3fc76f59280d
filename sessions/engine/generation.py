"""How one reply is to be generated."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

from sessions.sampling_params import CONSTRAINTS, SAMPLERS


@dataclass(frozen=True, kw_only=True)
class SamplingParams:
    """The generation fields with their defaults."""

    max_length: int = 256
    temperature: float = 0.5
    top_k: int = 40
    top_p: float = 0.9
    typical: float = 0.0
    min_p: float = 0.0
    repetition_penalty: float = 1.15
    repetition_range: int = 0
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    seed: int = -1
    stop: Sequence[str | int] = ()
    logit_bias: Mapping[int, float | Literal[False]] = field(default_factory=dict)
    ignore_eos: bool = False
    lora: str = ""
    stream: bool = False

    samplers: Sequence[str] = SAMPLERS
    tfs_z: float = 1.0
    top_a: float = 0.0
    top_n_sigma: float = 0.0
    dynatemp_range: float = 0.0
    dynatemp_exponent: float = 1.0
    dry_multiplier: float = 0.0
    dry_base: float = 1.75
    dry_allowed_length: int = 2
    dry_penalty_last_n: int = -1
    dry_sequence_breakers: Sequence[str] = ("\n", ":", '"', "*")
    xtc_probability: float = 0.0
    xtc_threshold: float = 0.1
    mirostat: int = 0
    mirostat_tau: float = 5.0
    mirostat_eta: float = 0.1
    skew: float = 0.0

    json_schema: Mapping[str, Any] | Literal[""] = ""
    regex: str = ""
    grammar: str = ""
    choices: Sequence[str] = ()
    stop_regex: Sequence[str] = ()
    token_healing: bool = False
    logprobs: int | None = None

    # No conversation has these.
    n: int = 1
    echo: bool = False
    """With `logprobs`, the prompt's tokens are scored too."""
    post_sampling_probs: bool = False
    """`logprobs` are those that the samplers leave."""
    penalize_prompt: bool = False
    """The presence and frequency penalties cover `repetition_range`, not only the reply."""

    def limit(self, room: int) -> int:
        """The most new tokens, where the context has `room` for so many."""
        return min(self.max_length, room) if self.max_length > 0 else room

    @property
    def constraint(self) -> str | None:
        """The name of the field that holds one. An empty schema allows any JSON."""
        return next((name for name in CONSTRAINTS if getattr(self, name) not in ("", (), [])), None)

    def samplers_in_use(self) -> list[str]:
        """In their order. Mirostat takes the place of them all."""
        is_on = {
            "penalties": self.repetition_penalty != 1
            or self.presence_penalty
            or self.frequency_penalty,
            "dry": self.dry_multiplier and self.dry_penalty_last_n,
            "top_n_sigma": self.top_n_sigma > 0,
            "temperature": self.temperature != 1 or self.dynatemp_range,
            "top_k": self.top_k > 0,
            "top_p": 0 < self.top_p < 1,
            "top_a": self.top_a,
            "min_p": self.min_p,
            "tfs_z": 0 < self.tfs_z < 1,
            "typ_p": 0 < self.typical < 1,
            "xtc": self.xtc_probability and self.xtc_threshold <= 0.5,
        }
        return [] if self.mirostat else [name for name in self.samplers if is_on[name]]
