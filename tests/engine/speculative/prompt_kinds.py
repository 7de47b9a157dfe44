"""Prompts of a few kinds, as bytes in a chat template, and drafts that are routed by them."""

import json
import random
import shutil

from outrider.speculative.versions.domains import CONFIG_KEY


def prompts_like(template, count, seed=0):
    rng = random.Random(seed)
    return [list(b"<system>You help.<user>" + template % rng.randbytes(12).hex().encode()) for _ in range(count)]


SQL, SUMS, CHAT = b"Tables: %s. Write one query.", b"%s? Work it out step by step.", b"Hello, %s"


def with_routing(draft, folder, routing):
    shutil.copytree(draft, folder)
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | {CONFIG_KEY: routing}))
    return folder
