"""A small OpenAI server on loopback that records what it is sent."""

import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

PIECES = ["one ", "two\u2028three ", "four"]
TOKENS = 7


def chunk(delta=None, finish_reason=None, **choice):
    return {"choices": [{"index": 0, "delta": delta or {}, "finish_reason": finish_reason, **choice}]}


def reply(body, pieces=PIECES, logprob=-0.5, cached=0):
    """Seven tokens in three chunks: seven steps, or two under speculation."""
    chunks = [chunk({"role": "assistant", "content": ""})]
    for piece in pieces:
        if "messages" in body:
            chunks.append(
                chunk({"content": piece}, logprobs=body.get("logprobs") and {"content": [{"logprob": logprob}]})
            )
        else:
            chunks.append(chunk(text=piece, logprobs=body.get("logprobs") and {"token_logprobs": [logprob]}))
    usage = {"completion_tokens": TOKENS, "prompt_tokens": 5, "prompt_tokens_details": {"cached_tokens": cached}}
    steps = TOKENS if body.get("speculation", "off") == "off" else 2
    return [*chunks, chunk(finish_reason="length"), {"choices": [], "usage": usage, "speculation": {"steps": steps}}]


def prompt_of(body):
    return body["prompt"] if "prompt" in body else body["messages"][-1]["content"]


class MockServer(ThreadingHTTPServer):
    """`respond` maps a request's body to a list of chunks, or to a status and an error message."""

    request_queue_size = 128

    def __init__(self, owned_by="outrider", respond=reply, key=None):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.owned_by, self.respond, self.key = owned_by, respond, key
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.posts, self.authorizations = [], set()
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()

    @property
    def measured(self):
        """The bodies that came from the tests' workload, whose prompts are "row 0", "row 1" and so on."""
        return [body for _, body in self.posts if prompt_of(body).startswith("row ")]


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        if self._is_authorized():
            if self.path == "/v1/models":
                model = {"id": "tiny", "owned_by": self.server.owned_by, "learns_from_requests": True}
                self._send(200, json.dumps({"data": [model]}))
            elif self.path == "/admin/jobs":
                self._send(200, json.dumps({"jobs": []}))
            else:
                self._send(404, "<html>Not found</html>")

    def do_POST(self):
        body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        if self._is_authorized():
            self.server.posts.append((self.path, body))
            answer = self.server.respond(body)
            if isinstance(answer, tuple):
                self._send(answer[0], json.dumps({"error": {"message": answer[1]}}))
            else:
                events = [json.dumps(item, ensure_ascii=False) for item in answer]
                self._send(200, "".join(f"data: {event}\n\n" for event in [*events, "[DONE]"]))

    def _is_authorized(self):
        given = self.headers["Authorization"]
        self.server.authorizations.add(given)
        if self.server.key and given != f"Bearer {self.server.key}":
            self._send(401, json.dumps({"error": {"message": f"wrong key: {given}"}}))
            return False
        return True

    def _send(self, status, text):
        self.send_response(status)
        self.end_headers()
        self.wfile.write(text.encode())

    def log_message(self, *args):
        pass
