"""One draft replica that serves several targets."""

from outrider.outputs import join_outputs
from tests.engine.rig import PROMPT, params, run_to_end
from tests.engine.speculative.simulator import H100_8B, SimulatedChannel, Simulation


def test_two_targets_may_hold_a_request_with_one_id():
    """After a failover, the draft may hear from the new target before it knows that the old one has gone."""
    old, new = (Simulation(H100_8B, split=True) for _ in range(2))
    channel = old.bind(0.003)
    draft = channel.service
    new.remote.bind(SimulatedChannel(old, draft, 0.003), draft.handshake("draft"))
    for simulation in (old, new):
        simulation.engine.add_request(PROMPT, params(speculation=3, logprobs=None, max_tokens=64), request_id="same")
        for _ in range(4):
            simulation.engine.step()
    assert draft.stats()["requests"] == 2
    channel.close()

    assert join_outputs(run_to_end(new.engine)["same"]).speculation.accepted > 20
    assert new.engine.stats()["drafters"]["model"]["lost_connections"] == 0
    assert new.engine.stats()["error"] is None
    left = draft.stats()
    assert (left["requests"], left["free_blocks"]) == (0, left["total_blocks"])
