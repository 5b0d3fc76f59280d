"""The sampling defaults on /v1."""

from sessions.config.settings import Settings
from sessions.params.sampling import SamplingParams
from sessions.reply.params import ApiDefaults

_OWN = SamplingParams(max_length=-1, think_budget=-1, call_budget=0)
_FORMAT = SamplingParams(stream=False, reasoning="separate", logprobs=None)


def api_defaults(settings: Settings) -> ApiDefaults:
    """The server's settings apply, except those that would change the format of the reply."""
    length = settings.v1_max_tokens
    over_server = _FORMAT.replace(max_length=length) if length else _FORMAT
    return ApiDefaults(_OWN, over_server=over_server, max_length_cap=settings.v1_max_tokens_cap)
