"""A second, real kube-scheduler that says on which nodes a pod passes all its filters.

Its extender is called with the nodes that passed, notes them, and keeps only the one that the plan names. The pod
itself is not changed, as pinning it by affinity would change which nodes its spreads count.
"""

import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

NAME = "judge"
PLANNED_NODE = "example.com/planned-node"


class Judge:
    def __init__(self, plane):
        self.passed = passed = {}  # by pod: the nodes that passed on its first attempt

        class Extender(BaseHTTPRequestHandler):
            def do_POST(self):
                request = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
                metadata, nodes = request["Pod"]["metadata"], request["NodeNames"]
                passed.setdefault(metadata["name"], nodes)
                body = json.dumps(
                    {"NodeNames": [name for name in nodes if name == metadata["annotations"][PLANNED_NODE]]}
                )
                self.send_response(200)
                self.end_headers()
                self.wfile.write(body.encode())

            def log_message(self, *_):
                pass

        self._server = ThreadingHTTPServer(("127.0.0.1", 0), Extender)
        threading.Thread(target=self._server.serve_forever, daemon=True).start()
        extender = {
            "urlPrefix": f"http://127.0.0.1:{self._server.server_port}",
            "filterVerb": "filter",
            "nodeCacheCapable": True,
        }
        plane.add_scheduler(NAME, extenders=[extender], percentageOfNodesToScore=100)

    def close(self):
        self._server.shutdown()
        self._server.server_close()


def judged(pod, node):
    metadata = pod["metadata"] | {"annotations": {PLANNED_NODE: node}}
    return pod | {"metadata": metadata, "spec": pod["spec"] | {"schedulerName": NAME}}
