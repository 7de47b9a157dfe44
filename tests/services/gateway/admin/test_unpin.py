"""An unpin that names a version."""

from outrider_learning.config import Storage
from outrider_learning.registry.registry import Registry
from tests.learning.rig import publish
from tests.services.rig import serving


def test_it_ends_only_that_versions_pin(target, tmp_path):
    storage = Storage(tmp_path, "target", "draft")
    registry = Registry(storage)
    for lineage in ("model", "model/sql"):
        publish(registry, target, lineage)
    registry.update(lambda state: (state.drafts.pin("v1"), state.drafts.pin("v2")))
    with serving(target, target, storage=storage) as rig:

        def unpin(**body):
            return rig.http.post("/admin/drafts/unpin", json=body).status_code, sorted(registry.read().drafts.pins)

        for body in ({"version": "base"}, {"version": "v9"}, {"version": "v1", "domain": "sql"}):
            assert unpin(**body) == (409, ["model", "model/sql"])
        assert unpin(version="v2") == unpin(version="v2") == (200, ["model"])  # a retry does no harm
        assert unpin() == (200, [])
