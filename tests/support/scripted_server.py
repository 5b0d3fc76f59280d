"""The real server on a scripted model, which obeys the last line that it was sent.

FOREVER goes on without end, FAIL fails after three letters, and anything else gets "ok".
While the file `hang` is in the data folder no forward pass ends, and while `broken` is, each fails.
Each row of logits adds a byte to the file `steps` there, so prefill and prefetch add none.
A model with `broken` in its path fails to load, and the model `seeing` sees pictures.
Prefetch and speculative decoding are on, as they are by default.
"""

import time
from dataclasses import replace

from sessions.backends.loader import adapter_names
from sessions.cli.options import settings_loader, with_settings
from sessions.errors import StartError
from sessions.service import build_service
from sessions.web.server.gunicorn import run
from tests.support.scripted import EOS, ScriptedBackend


def obey(tokens, adapter):
    text = bytes(token for token in tokens[-200:] if token < 256).rpartition(b"USER: ")[2]
    if b"FOREVER" in text or text.endswith(b"xxxx"):
        time.sleep(0.005)
        return ord("x")
    if text.endswith(b"abc"):
        raise RuntimeError("the scripted fault")
    reply = b"abc" if b"FAIL" in text else b"ok"
    said = max(n for n in range(len(reply) + 1) if text.endswith(reply[:n]))
    return [*reply, EOS][said]


def load(settings, model=obey):
    while (settings.data_folder / "keep-loading").exists():
        time.sleep(0.02)
    if "broken" in settings.model:
        raise StartError(f"Cannot load {settings.model} as a GGUF model.")
    steps = (settings.data_folder / "steps").open("ab", buffering=0)

    def counting_model(tokens, adapter):
        steps.write(b".")
        return model(tokens, adapter)

    backend = ScriptedBackend(
        counting_model,
        slots=settings.slots,
        context=settings.length or 16384,
        adapters=adapter_names(settings.lora),
    )

    def before_step(chunks):
        while (settings.data_folder / "hang").exists():
            time.sleep(0.02)
        if (settings.data_folder / "broken").exists():
            raise RuntimeError("the device is lost")

    if settings.model == "seeing":
        from tests.support.pictures import ScriptedVision

        backend.vision = ScriptedVision()
    backend.before_step = before_step
    return backend


@with_settings
def serve(settings):
    reread = settings_loader()

    def untuned():
        return replace(reread(), prefill_chunk=64)

    run(untuned(), lambda settings: build_service(settings, load), untuned)


if __name__ == "__main__":
    serve()
