"""Drafts, jobs and purges. Each route is a change to the registry, which targets and the trainer then follow."""

import asyncio
import re
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import asdict
from typing import Any, TypeVar

from fastapi import APIRouter, Depends, Request
from starlette.responses import Response

from outrider.errors import RequestError
from outrider.names import DOMAIN_RULE, is_domain, join_lineage, main_drafter, split_lineage
from outrider.outputs import BASE_VERSION
from outrider_learning.config import Bases, Storage
from outrider_learning.deployment.deployment import Deployment
from outrider_learning.deployment.record import DeploymentRecord, Exported
from outrider_learning.errors import Conflict, LearningError, Unavailable
from outrider_learning.purge.purge import purge
from outrider_learning.registry.drafts import Drafts, Version
from outrider_learning.registry.state import State
from outrider_learning.storage.checkpoints import WEIGHTS_FILE
from outrider_learning.storage.export import Export
from outrider_services.gateway.admin import schemas as bodies
from outrider_services.gateway.admin.confirmation import confirm_purge
from outrider_services.gateway.auth import Access
from outrider_services.gateway.http.request_body import read_body
from outrider_services.rpc.discovery import Discovery

Result = TypeVar("Result")
# Serve gathers a streamed body into messages with no back-pressure, so a file goes in pieces.
_PIECE_BYTES = 2 << 20


class LearningRoutes:
    def __init__(self, storage: Storage, bases: Bases, access: Access, directory: Discovery, *, learn: bool) -> None:
        self._deployment = Deployment(storage)
        self._access = access
        self._directory = directory
        self._bases = bases
        self._main = main_drafter(bases)
        self._why_off = "it runs with --no-learn" if not learn else None if bases else "it has no draft model or head"
        # Its own threads, so that a registry that hangs cannot use up those that replies need.
        self._threads = ThreadPoolExecutor(4, thread_name_prefix="registry")

        async def require_admin(request: Request) -> None:
            access.require_admin(request)

        self.router = router = APIRouter(prefix="/admin", dependencies=[Depends(require_admin)])
        router.get("/drafts")(self._list_drafts)
        router.post("/drafts/pin")(self._pin)
        router.post("/drafts/activate")(self._activate)
        router.post("/drafts/unpin")(self._unpin)
        router.post("/drafts/rollback")(self._roll_back)
        router.get("/drafts/{version}/files")(self._list_files)
        router.get("/drafts/{version}/files/{name:path}")(self._download)
        router.get("/jobs")(self._list_jobs)
        router.post("/jobs")(self._start_job)
        router.get("/jobs/{job_id}")(self._show_job)
        router.post("/jobs/{job_id}/cancel")(self._cancel_job)
        router.post("/learning")(self._pause_or_resume)
        router.post("/speculation")(self._switch_speculation)
        router.post("/purge")(self._purge)
        router.post("/forget")(self._forget)

    @property
    def is_on(self) -> bool:
        return self._why_off is None

    async def status(self) -> tuple[dict[str, Any], list[dict[str, Any]]]:
        """The summary of learning, and the trainer's entry if one is alive."""
        try:
            state = await self._read()
        except LearningError as error:
            return self._identify() | {"error": str(error)}, []
        scored = [job for job in state.jobs if job.held_out]
        summary = self._identify() | {
            **self._describe_lineages(state.drafts),
            "rolled_back": [version.version for version in state.drafts.versions if version.state == "rolled_back"],
            "paused": state.paused,
            "job_outcomes": state.count_outcomes(),
            "last_job": scored[-1].model_dump() if scored else None,
            "error": None,
        }
        return summary, [state.live_lease.trainer] if state.live_lease else []

    async def _list_drafts(self) -> dict[str, Any]:
        return self._describe((await self._read()).drafts)

    async def _pin(self, request: Request) -> dict[str, Any]:
        body = await read_body(request, bodies.PinBody.parse)
        lineage = await self._find_lineage_of(body.version, body)
        if await self._call(lambda: self._find_copy(body.version)):
            raise Conflict(f"{body.version} in the store is a copy of another deployment's; activate it to adopt it")
        return await self._decide(lambda drafts: drafts.pin(body.version, lineage))

    async def _activate(self, request: Request) -> dict[str, Any]:
        body = await read_body(request, bodies.PinBody.parse)
        lineage = await self._find_lineage_of(body.version, body)
        copy = await self._call(lambda: self._find_copy(body.version))
        if copy and (tenant := copy.find_purged(self._deployment.record.purges)):
            raise Conflict(f"{body.version} was trained on requests of {tenant}, who has been purged since")

        def activate(drafts: Drafts) -> None:
            if copy:
                drafts.adopt(copy)
            drafts.activate(body.version, lineage)

        return await self._decide(activate)

    async def _unpin(self, request: Request) -> dict[str, Any]:
        body = await read_body(request, bodies.LineageBody.parse, may_be_empty=True)
        lineage = self._find_lineage(body.drafter, body.domain)
        return await self._decide(lambda drafts: drafts.unpin(lineage))

    async def _roll_back(self, request: Request) -> dict[str, Any]:
        body = await read_body(request, bodies.RollbackBody.parse, may_be_empty=True)
        lineage = await self._find_lineage_of(body.version, body)
        return await self._decide(lambda drafts: drafts.roll_back("rolled back by an operator", body.version, lineage))

    async def _list_files(self, version: str) -> dict[str, Any]:
        export = await self._open_export(version)
        return {"version": version, "files": [asdict(file) for file in await self._call(export.list_files)]}

    async def _download(self, version: str, name: str, offset: str = "0") -> Response:
        if not re.fullmatch(r"[0-9]{1,13}", offset):
            raise RequestError("offset must be a number of bytes", "offset")
        export = await self._open_export(version)
        piece = await self._call(lambda: export.read(name, int(offset), _PIECE_BYTES))
        if name == WEIGHTS_FILE and not int(offset):
            await self._call(lambda: self._note_export(version))
        return Response(piece, media_type="application/octet-stream")

    async def _list_jobs(self) -> dict[str, Any]:
        return {"jobs": [job.model_dump() for job in (await self._read()).jobs]}

    async def _start_job(self, request: Request) -> dict[str, Any]:
        body = await read_body(request, bodies.JobBody.parse, may_be_empty=True)
        if self._why_off:
            raise Conflict(f"this server does not train: {self._why_off}")
        lineage = self._find_lineage(body.drafter, body.domain)
        job = await self._update(lambda state: state.request_job("manual", body.loss, lineage))
        return job.model_dump()

    async def _show_job(self, job_id: str) -> dict[str, Any]:
        return (await self._read()).job(job_id).model_dump()

    async def _cancel_job(self, job_id: str) -> dict[str, Any]:
        return (await self._update(lambda state: state.cancel_job(job_id))).model_dump()

    async def _pause_or_resume(self, request: Request) -> dict[str, Any]:
        body = await read_body(request, bodies.LearningBody.parse)
        await self._update(lambda state: setattr(state, "paused", body.paused))
        return {"paused": body.paused}

    async def _switch_speculation(self, request: Request) -> dict[str, Any]:
        body = await read_body(request, bodies.SpeculationBody.parse)
        await self._update(lambda state: setattr(state, "speculation", body.enabled))
        return {"enabled": body.enabled}

    async def _purge(self, request: Request) -> dict[str, Any]:
        body = await read_body(request, bodies.PurgeBody.parse)
        result = await self._call(lambda: purge(self._deployment, body.tenant, self._access.names))
        has_trainer = await confirm_purge(result, self._directory, self._read)
        if self._deployment.record.topics and not has_trainer:
            result.remains.append("the replay buffer of a trainer on another machine, until that trainer runs again")
        return asdict(result)

    async def _forget(self, request: Request) -> dict[str, Any]:
        body = await read_body(request, bodies.ForgetBody.parse)
        await self._call(lambda: self._deployment.forget(body.store))
        return {"stores": sorted(self._deployment.record.markers)}

    def _identify(self) -> dict[str, Any]:
        storage = self._deployment.storage
        return {
            "enabled": self.is_on,
            "namespace": storage.namespace,
            "deployment": storage.deployment_id,
            "stores": sorted(self._deployment.record.markers),
            "retention_days": storage.retention_seconds / 86400,
        }

    def _find_copy(self, name: str) -> Version | None:
        registry = self._deployment.registry()
        with suppress(Unavailable):  # a pin must work while the store is away
            if re.fullmatch(r"v[0-9]{1,9}", name) and (found := registry.store.describe(name)):
                return found if registry.store.is_unadopted(found, registry.read().drafts) else None
        return None

    def _note_export(self, name: str) -> None:
        """So that a later purge can say what it cannot reach."""
        if version := self._deployment.registry().read().drafts.find(name):
            export = Exported(time=time.time(), oldest=version.oldest_requests())
            self._deployment.add(DeploymentRecord(exports={f"{self._deployment.storage.namespace}/{name}": export}))
            self._deployment.read()

    async def _call(self, call: Callable[[], Result]) -> Result:
        return await asyncio.wrap_future(self._threads.submit(call))

    async def _read(self) -> State:
        return await self._call(lambda: self._deployment.registry().read())

    async def _update(self, change: Callable[[State], Result]) -> Result:
        return await self._call(lambda: self._deployment.registry().update(change))

    async def _decide(self, change: Callable[[Drafts], None]) -> dict[str, Any]:
        def decide(state: State) -> Drafts:
            change(state.drafts)
            return state.drafts

        return self._describe(await self._update(decide))

    async def _open_export(self, version: str) -> Export:
        main = self._find_lineage(None, None)
        return await self._call(lambda: Export(self._deployment.registry(), self._bases, version, main))

    async def _find_lineage_of(self, name: str | None, body: bodies.LineageBody) -> str:
        """A version implies its lineage, which the body must not contradict."""
        lineage = self._find_lineage(body.drafter, body.domain)
        if name and (body.drafter or body.domain):
            version = (await self._read()).drafts.find(name)
            if version and version.lineage != lineage:
                raise Conflict(f"{name} is a version of {version.lineage}, not of {lineage}")
        return lineage

    def _find_lineage(self, drafter: str | None, domain: str | None) -> str:
        if self._main is None:
            raise Conflict("this server has no draft model or head")
        if drafter not in (None, *self._bases):
            raise RequestError(f"drafter must be one that this server trains: {', '.join(self._bases)}", "drafter")
        if domain is not None and not is_domain(domain):
            raise RequestError(f"domain {DOMAIN_RULE}", "domain")
        if domain and drafter not in (None, self._main):
            raise RequestError(f"only the main drafter, {self._main}, has a draft for each domain", "domain")
        return join_lineage(drafter or self._main, domain)

    def _describe_lineages(self, drafts: Drafts) -> dict[str, Any]:
        """The main drafter's stands at the top too."""
        if self._main is None:
            return {"active": None, "pinned": None, "lineages": {}}
        lineages = {
            lineage: {"active": drafts.active(lineage), "pinned": drafts.pins.get(lineage)}
            for lineage in (*self._bases, *drafts.domain_lineages(self._main))
        }
        return {**lineages[self._main], "lineages": lineages}

    def _describe(self, drafts: Drafts) -> dict[str, Any]:
        base = {"version": BASE_VERSION, "lineage": self._main, "state": "base", "stored": True}
        own = [version for version in drafts.versions if split_lineage(version.lineage)[0] in self._bases]
        learned = [version.model_dump(exclude={"data_until", "oldest", "watched"}) for version in own]
        return self._describe_lineages(drafts) | {"versions": [base, *learned] if self._main else []}
