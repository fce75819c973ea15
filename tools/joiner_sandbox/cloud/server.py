"""moto on loopback, behind one lock, with a place for the calls that it lacks."""

import json
import logging
import threading
from collections.abc import Callable, Iterable
from functools import cache
from typing import Any
from urllib.parse import urlsplit

from botocore.awsrequest import AWSResponse
from moto.core.botocore_stubber import MockRawResponse
from moto.moto_server.werkzeug_app import DomainDispatcherApplication, MotoRequestHandler, create_backend_app
from werkzeug.serving import make_server
from werkzeug.test import EnvironBuilder, run_wsgi_app
from werkzeug.wrappers import Request, Response

from joiner.aws.clients import Json
from joiner_sandbox.environment import LOOPBACK

JsonHandler = Callable[[Json], Json]


class CloudServer:
    def __init__(self) -> None:
        # moto's DynamoDB loses updates, and lets two conditional writes win, when requests overlap.
        self.lock = threading.RLock()
        self.handlers: dict[str, JsonHandler] = {}  # by X-Amz-Target, or by path
        self._moto = DomainDispatcherApplication(create_backend_app)
        # moto would list its own package's folder on every request.
        self._moto.get_backend_for_host = cache(self._moto.get_backend_for_host)
        logging.getLogger("werkzeug").setLevel(logging.ERROR)
        self._server = make_server(LOOPBACK, 0, self._serve, threaded=True, request_handler=MotoRequestHandler)
        self.url = f"http://{LOOPBACK}:{self._server.server_port}"
        threading.Thread(target=self._server.serve_forever, args=(0.05,), daemon=True).start()

    def close(self) -> None:
        self._server.shutdown()
        self._server.server_close()

    def answer(self, request: Any, **_: object) -> AWSResponse:
        """Answers a request from botocore in this process, with no socket. That client can then reach no other host."""
        url = urlsplit(request.url)
        if url.hostname != LOOPBACK:
            raise RuntimeError(f"the sandbox refuses to call {url.hostname}")
        body = request.body.read() if hasattr(request.body, "read") else request.body or b""
        headers = {
            name: value.decode() if isinstance(value, bytes) else value for name, value in request.headers.items()
        }
        built = EnvironBuilder(url.path, self.url, url.query, request.method, headers=headers, data=body)
        chunks, status, answered = run_wsgi_app(self._serve, built.get_environ(), buffered=True)
        return AWSResponse(request.url, int(status[:3]), dict(answered), MockRawResponse(b"".join(chunks)))

    def _serve(self, environ: dict[str, Any], start_response: Any) -> Iterable[bytes]:
        handler = self.handlers.get(environ.get("HTTP_X_AMZ_TARGET") or environ["PATH_INFO"])
        with self.lock:
            if handler is None:
                return list(self._moto(environ, start_response))
            answer = handler(json.loads(Request(environ).get_data() or "{}"))
        return Response(json.dumps(answer), content_type="application/json")(environ, start_response)


def page_of(items: list[Any], key: str, parameters: Json) -> Json:
    """Returns one page of a response. moto ignores MaxResults in the calls where paging matters most."""
    start = int(parameters.get("NextToken", 0))
    end = start + int(parameters.get("MaxResults", 100))
    return {key: items[start:end]} | ({"NextToken": str(end)} if end < len(items) else {})
