"""A good draft tree is a piece of the reply, so it must not outlive its request."""

from tests.engine.rig import create_engine, reply
from tests.engine.test_forgetting import holds


def test_a_drafter_keeps_no_tree_of_a_finished_request(target):
    engine = create_engine(target, target, kv_cache_gb=2e-4, max_model_len=64)
    output = reply(engine, max_tokens=14, speculation=12, store=False)
    assert output.speculation.accepted == 12
    assert not holds(engine, output.token_ids[3:10])
