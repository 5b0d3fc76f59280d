"""What the Python clients share. Import it first: it confines the process to the test's server."""

import atexit
import contextlib
import io
import json
import math
import os
import runpy
import sys
from urllib.parse import quote, urlsplit
from urllib.request import Request, urlopen

BASE_URL = os.environ["OPENAI_BASE_URL"]
TWO_CALLS = os.environ["TWO_CALLS"]
THOUGHT = os.environ["THOUGHT"]
TEXTS = ["A cat.", "The ferry leaves at noon!"]
_SERVER = urlsplit(BASE_URL)
_refused = []


def _only_our_server(event, arguments):
    if event == "socket.connect":
        address = arguments[1]
    elif event == "socket.getaddrinfo":
        address = arguments[:2]
    else:
        return
    if address != (_SERVER.hostname, _SERVER.port) and address[0] != _SERVER.hostname.encode():
        _refused.append(address)
        raise OSError(f"The test allows no connection to {address}.")


@atexit.register
def _fail_if_refused():
    """A library may swallow the error of its telemetry."""
    if _refused:
        print("The client tried to reach", _refused, file=sys.stderr, flush=True)
        os._exit(1)


sys.addaudithook(_only_our_server)


def _call(path, body=None):
    headers = {"Authorization": f"Bearer {os.environ['OPENAI_API_KEY']}"}
    data = body and json.dumps(body).encode()
    with urlopen(Request(f"http://{_SERVER.netloc}{path}", data, headers)) as response:
        return json.load(response)


def run_recipe():
    """Run the manual's recipe, which the test has written out. Returns its variables and output."""
    with contextlib.redirect_stdout(io.StringIO()) as output:
        variables = runpy.run_path("recipe.py")
    return variables, output.getvalue().split()


def stored(uuid):
    """The roles and texts of a conversation, from the native API."""
    messages = _call(f"/sessions/{quote(uuid)}")["messages"]
    return [(each["role"], each["content"]) for each in messages if each["role"] != "system"]


def has_our_vectors(vectors):
    """Whether these are the vectors that a plain request for `TEXTS` gets."""
    plain = _call("/v1/embeddings", {"input": TEXTS})["data"]
    pairs = zip(vectors, plain, strict=True)
    return all(math.dist(vector, each["embedding"]) < 1e-3 for vector, each in pairs)
