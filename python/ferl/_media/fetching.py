"""One HTTP request. `ferl_media::Access` decides which URLs are asked for, redirects included."""

import http.client
import time
import urllib.parse
import urllib.request

from .._errors import describe, problem

_REDIRECTS = (301, 302, 303, 307, 308)


def fetch(url: str, limit: int, timeout_s: float) -> bytes | str:
    """The body, which may be cut once it is over `limit` bytes, or the URL that it moved to."""
    deadline = time.monotonic() + timeout_s
    # Without the usual handlers, it follows no redirect and opens no other scheme.
    opener = urllib.request.OpenerDirector()
    for handler in (
        urllib.request.ProxyHandler,
        urllib.request.HTTPHandler,
        urllib.request.HTTPSHandler,
    ):
        opener.add_handler(handler())
    try:
        quoted = urllib.parse.quote(url, safe="%/:?#[]@!$&'()*+,;=")
        request = urllib.request.Request(quoted, headers={"User-Agent": "ferl"})
        with opener.open(request, timeout=max(timeout_s, 0.001)) as response:
            if response.status in _REDIRECTS and response.headers["Location"]:
                return urllib.parse.urljoin(url, str(response.headers["Location"]))
            if response.status == 200:
                return _body(response, limit, deadline)
            cause = f"the server answers {response.status}"
    except (OSError, ValueError, http.client.HTTPException) as error:
        cause = describe(error)
    raise problem("URL", cause, "check the URL")


def _body(response: http.client.HTTPResponse, limit: int, deadline: float) -> bytes:
    body = bytearray()
    while len(body) <= limit and (piece := response.read1(1 << 20)):
        if time.monotonic() > deadline:
            raise TimeoutError("timed out")
        body += piece
    if response.length and len(body) <= limit:
        raise ConnectionError("the connection closed early")
    return bytes(body)
