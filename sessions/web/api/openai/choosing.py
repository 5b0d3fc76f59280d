"""Choosing the model and the sampling parameters for a request on /v1."""

from typing import NamedTuple

from sessions.config.settings import Settings
from sessions.params.sampling import SamplingParams
from sessions.records import Conversation
from sessions.reply.generate import ReplyRunner
from sessions.service import Service
from sessions.web.api.openai.completion_bodies import OpenAIBody
from sessions.web.api.profiles import OPENAI
from sessions.web.http.routing import runner_of


class Choice(NamedTuple):
    """What answers a request."""

    runner: ReplyRunner
    name: str
    """That of the model or adapter, for the reply to report."""
    params: SamplingParams


def choose(service: Service, body: OpenAIBody) -> Choice:
    model, adapter = service.models.for_compatible_api(body.model)
    runner = runner_of(model)
    given = adapter.overridden_by(body.sampling_params().replace(model=model.name))
    params = runner.params.resolve(given, defaults=api_defaults(runner, service.settings))
    return Choice(runner, model.name_with(given.lora), _capped(params, service.settings))


def choose_for_turn(
    service: Service, body: OpenAIBody, conversation: Conversation
) -> tuple[Choice, SamplingParams]:
    """Also returns the request's own layer, which goes over the conversation's settings.

    Clients must name a model, so a name that we do not know stands for the conversation's.
    """
    models = service.models
    model, adapter = models.for_compatible_api(body.model)
    if not (adapter.lora or any(map(models.find, (body.model, body.model.rpartition(":")[0])))):
        model = models.for_chat("", conversation)
    runner = runner_of(model)
    # The last two decide the format of the reply, so no stored setting may change them.
    own = body.sampling_params().replace(model=model.name, stream=body.stream, reasoning="separate")
    given = adapter.overridden_by(own)
    params = runner.params.for_conversation(
        conversation, given, api_defaults(runner, service.settings)
    )
    params = _capped(params, service.settings)
    name = model.name_with(given.given().get("lora", conversation.settings.get("lora", "")))
    # The length shapes the context window, so the prefetch of the next turn has to know it.
    return Choice(runner, name, params), given.replace(max_length=params.max_length)


def api_defaults(runner: ReplyRunner, settings: Settings) -> SamplingParams:
    """The server's settings apply, except those that would change the format of the reply."""
    defaults = runner.params.defaults_with(OPENAI.defaults)
    max_length = settings.v1_max_tokens or defaults.max_length
    return defaults.replace(
        max_length=max_length, stream=False, reasoning="separate", logprobs=None
    )


def _capped(params: SamplingParams, settings: Settings) -> SamplingParams:
    cap = settings.v1_max_tokens_cap
    return params.replace(max_length=params.limit(cap), call_budget=0) if cap else params
