"""The gateway's app and a real engine in this process, on a loopback port."""

import asyncio
import socket
import tempfile
import threading
import time
from contextlib import contextmanager
from pathlib import Path

import httpx
import openai
import uvicorn

from outrider import Engine
from outrider.tokenizer import Tokenizer
from outrider_learning.config import Storage
from outrider_learning.replica import TargetLearning
from outrider_services.access import Access
from outrider_services.admin.routes import LearningRoutes
from outrider_services.app import create_app
from outrider_services.target.host import EngineHost

MODEL = "tiny/model"
OPEN = Access.from_keys([], None, loopback_only=True)


def wait_until(condition, timeout=60):
    deadline = time.monotonic() + timeout
    while not (result := condition()):
        assert time.monotonic() < deadline, "the condition never came true"
        time.sleep(0.02)
    return result


class SteerableEngine:
    """A real engine that a test can hold still or break, and that records what it was asked."""

    def __init__(self, target, draft, learn):
        options = {"dtype": "float32", "draft_precision": "exact", "kv_cache_gb": 0.05, "threads": 1}
        self._engine = Engine(target, draft, learn=learn, **options)
        self.held = False
        self.broken = False
        self.requests = []
        self.num_tokens = 0

    def __getattr__(self, name):
        return getattr(self._engine, name)

    def add_request(self, token_ids, params, **options):
        self.requests.append((token_ids, params, options))
        return self._engine.add_request(token_ids, params, **options)

    def step(self):
        if self.broken:
            raise RuntimeError("broken on purpose")
        if self.held:
            time.sleep(0.005)
            return []
        outputs = self._engine.step()
        self.num_tokens += sum(len(output.token_ids) for output in outputs)
        return outputs


class Rig:
    def __init__(self, url, engine, host):
        self.url = url
        self.engine = engine
        self.host = host
        self.http = httpx.Client(base_url=url, timeout=60, trust_env=False)
        self.client = openai.OpenAI(base_url=f"{url}/v1", api_key="unused", max_retries=0, timeout=60)

    def complete(self, prompt="Once upon", **options):
        """Greedy and deaf to end tokens, unless told otherwise."""
        options = {"temperature": 0, "ignore_eos": True} | options
        stream = options.pop("stream", False)
        return self.client.completions.create(model=MODEL, prompt=prompt, stream=stream, extra_body=options)

    def chat(self, messages="Hello", **options):
        options = {"temperature": 0, "ignore_eos": True, "max_tokens": 12} | options
        messages = [{"role": "user", "content": messages}] if isinstance(messages, str) else messages
        stream = options.pop("stream", False)
        return self.client.chat.completions.create(model=MODEL, messages=messages, stream=stream, extra_body=options)

    def replica(self, role):
        [replica] = [entry for entry in self.http.get("/admin/status").json()["replicas"] if entry["role"] == role]
        return replica

    def num_in_engine(self):
        status = self.replica("target")
        return status["running"] + status["waiting"]

    @contextmanager
    def holding(self):
        self.engine.held = True
        try:
            yield
        finally:
            self.engine.held = False


@contextmanager
def serving(target, draft=None, access=OPEN, max_requests=256, storage=None, learn=True):
    state = tempfile.TemporaryDirectory()
    storage = storage or Storage(Path(state.name), "target", "draft")
    engine = SteerableEngine(target, draft, learn)
    learning = TargetLearning(storage, draft, logs=learn and draft is not None)
    host = EngineHost(lambda: engine, learning, {"pid": 2, "node": "here"})
    app = create_app(
        host,
        Tokenizer(target),
        model=MODEL,
        access=access,
        learning=LearningRoutes(storage, draft, access, learn=learn),
        max_requests=max_requests,
        identity={"pid": 1, "node": "here"},
    )
    server = uvicorn.Server(uvicorn.Config(app, log_level="critical", timeout_graceful_shutdown=1))
    listener = socket.create_server(("127.0.0.1", 0), backlog=512)
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)

    async def run():
        await host.start()
        await server.serve([listener])
        await host.stop()

    rig = Rig(f"http://127.0.0.1:{listener.getsockname()[1]}", engine, host)
    thread = threading.Thread(target=asyncio.run, args=[run()], daemon=True)
    thread.start()
    try:
        wait_until(lambda: rig.http.get("/health").status_code == 200)
        yield rig
    finally:
        rig.http.close()
        rig.client.close()
        server.should_exit = True
        thread.join()
        state.cleanup()
