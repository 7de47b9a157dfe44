"""A drafter is one module, which the registry finds by itself."""

import subprocess
import sys

from outrider.speculative import registry

NEW_DRAFTER = """
from outrider.speculative.drafters.base import Drafter, DraftOutput
from outrider.speculative.drafters.spec import DrafterSpec, without_weights
from outrider.tree import ROOT, TokenTree


class RepeatDrafter(Drafter):
    def submit(self, jobs, context):
        self._output = DraftOutput({job.request_id: TokenTree([job.tokens[-1]], [ROOT], [0.5]) for job in jobs})


DRAFTERS = (DrafterSpec(name="repeat", order=25, plan=without_weights(RepeatDrafter)),)
"""
PROGRAM = """
import sys
from outrider.speculative import drafters

drafters.__path__.append(sys.argv[1])
from outrider.speculative.registry import BUILT_IN

assert "repeat" in BUILT_IN
assert not {"torch", "transformers"} & set(sys.modules), "a gateway must be able to read the registry"
from outrider import Engine, SamplingParams

engine = Engine(sys.argv[2], "repeat", device="cpu", threads=1)
params = SamplingParams(max_tokens=9, logit_bias={7: 100}, speculation={"drafter": "repeat", "length": 1})
print(*engine.info.drafters, engine.generate([[1, 2]], params)[0].speculation.accepted)
"""


def test_a_new_module_is_all_that_a_new_drafter_takes(tmp_path, target):
    (tmp_path / "repeat.py").write_text(NEW_DRAFTER)
    result = subprocess.run(
        [sys.executable, "-c", PROGRAM, tmp_path, target], capture_output=True, text=True, check=False
    )
    assert result.stdout.split() == ["grammar", "lookup", "repeat", "4"], result.stderr


def test_the_order_of_the_drafters_and_their_kinds():
    assert list(registry.DRAFTERS) == ["grammar", "lookup", "lookahead", "medusa", "mtp", "eagle", "model", "self"]
    assert registry.TRAINED == ("model", "eagle", "mtp", "medusa")
    assert registry.BUILT_IN == ("eagle", "mtp", "medusa", "self", "lookahead")
