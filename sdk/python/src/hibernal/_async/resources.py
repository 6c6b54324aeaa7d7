"""Atespaces, templates, images, secrets and tags."""

from __future__ import annotations

import builtins
import time
from collections.abc import AsyncGenerator, Iterable
from contextlib import suppress
from pathlib import Path
from typing import Any, ClassVar, Generic, TypeVar

from .. import _archive, _manifest, _values, errors, proto
from .. import _asyncio as io
from .scope import AsyncScope, create_atespace, ensure_atespace
from .session import AsyncSession

R = TypeVar("R")

LONGEST_POLL_SECONDS = 0.25


async def pages(session: AsyncSession, method: io.Unary[Any, R], request: Any) -> AsyncGenerator[R, None]:
    """A page may be empty and still have a next one."""
    while True:
        page: Any = await session.call(method, request, repeatable=True)
        yield page
        if not page.next_page_token:
            return
        request.options.page_token = page.next_page_token


class AsyncCollection(Generic[R]):
    """The API names these calls and their fields alike for every kind."""

    _service: ClassVar[str] = "control"
    _kind: ClassVar[str]
    _field: ClassVar[str]
    _is_global: ClassVar[bool] = False

    def __init__(self, scope: AsyncScope) -> None:
        self._scope = scope

    def _rpc(self, session: AsyncSession, name: str, **fields: object) -> tuple[io.Unary[Any, Any], Any]:
        return getattr(getattr(session, self._service), name), getattr(proto, f"{name}Request")(**fields)

    async def _call(self, verb: str, name: str, *, repeatable: bool) -> R:
        session, atespace = await self._scope.open()
        ref = _values.reference(name, "" if self._is_global else atespace)
        method, request = self._rpc(session, verb + self._kind, **{self._field: ref})
        record: R = await session.call(method, request, repeatable=repeatable)
        return record

    async def get(self, name: str) -> R:
        return await self._call("Get", name, repeatable=True)

    async def list(self) -> AsyncGenerator[R, None]:
        session, atespace = await self._scope.open()
        method, request = self._rpc(
            session, f"List{self._kind}s", **{} if self._is_global else {"atespace": atespace}
        )
        async for page in pages(session, method, request):
            for record in getattr(page, f"{self._field}s"):
                yield record

    async def delete(self, name: str, *, missing_ok: bool = False) -> None:
        with suppress(*[errors.NotFound] if missing_ok else []):
            await self._call("Delete", name, repeatable=missing_ok)


class AsyncTags(AsyncCollection[proto.Tag]):
    _kind, _field = "Tag", "tag"


class AsyncAtespaces(AsyncCollection[proto.Atespace]):
    _kind, _field, _is_global = "Atespace", "atespace", True

    async def create(self, name: str, *, exist_ok: bool = False) -> proto.Atespace:
        session, _ = await self._scope.open()
        if exist_ok:
            return await ensure_atespace(session, name)
        return await create_atespace(session, name, repeatable=False)


class AsyncSecrets(AsyncCollection[proto.Secret]):
    _service, _kind, _field = "hibernal", "Secret", "secret"

    async def set(self, name: str, value: str | bytes, grant: Iterable[str] | None = None) -> proto.Secret:
        """Creates or replaces it. `grant` names other atespaces that may use it; None keeps those it has."""
        session, atespace = await self._scope.open(to_create=True)
        if not (data := _values.encode(value)):
            # To an update, no value would mean the old one.
            raise errors.InvalidArgument(f"the value of secret {name} is empty")
        metadata = _values.metadata(_values.reference(name, atespace))
        new = proto.Secret(metadata=metadata, granted_atespaces=_values.several("grant", grant))

        async def attempt() -> proto.Secret:
            with suppress(errors.NotFound):
                secret = await self.get(name) if grant is None else new
                update = proto.UpdateSecretRequest(secret=secret, value=data)
                return await session.once(session.hibernal.UpdateSecret, update)
            try:
                return await session.once(
                    session.hibernal.CreateSecret, proto.CreateSecretRequest(secret=new, value=data)
                )
            except errors.AlreadyExists as error:
                raise errors.Aborted(error.message) from None

        return await session.retrying(attempt, repeatable=True)


class AsyncImages:
    def __init__(self, scope: AsyncScope) -> None:
        self._scope = scope

    async def load(self, path: _values.LocalPath, name: str | None = None) -> builtins.list[str]:
        """Imports an OCI layout or a `docker save` file, and returns its images as NAME@sha256:..."""
        session, _ = await self._scope.open()
        source = Path(path)

        async def requests() -> AsyncGenerator[proto.ImportImageRequest, None]:
            first = name
            async for chunk in io.pull(_archive.pack_image(source)):
                yield proto.ImportImageRequest(chunk=chunk, name=first)
                first = None

        reply = await session.retrying(
            lambda: session.send(session.hibernal.ImportImage, requests()),
            repeatable=source.is_dir() or source.is_file(),
        )
        return [image.reference for image in reply.images]

    async def pull(self, reference: str) -> str:
        """Fetches an image, unless it was imported, and returns it as NAME@sha256:..."""
        session, _ = await self._scope.open()
        replies = await session.collect(
            session.hibernal.PullImage, proto.PullImageRequest(reference=reference)
        )
        return replies[-1].image.reference


class AsyncTemplates(AsyncCollection[proto.ActorTemplate]):
    _kind, _field = "ActorTemplate", "actor_template"

    async def create(
        self,
        manifest: _manifest.Manifest,
        *,
        wait: bool = True,
        exist_ok: bool = False,
        timeout: _values.Duration | None = None,
    ) -> proto.ActorTemplate:
        """Takes a dict, a record, or the path of a YAML or JSON file. Images' tags become digests."""
        template = _manifest.template(manifest)
        session, atespace = await self._scope.open(to_create=not template.metadata.atespace)
        template.metadata.atespace = template.metadata.atespace or atespace
        name, images = f"{template.metadata.atespace}/{template.metadata.name}", AsyncImages(self._scope)
        for container in template.containers:
            if container.image and "@" not in container.image:
                container.image = await images.pull(container.image)
        for volume in template.volumes:
            if volume.image.reference and "@" not in volume.image.reference:
                volume.image.reference = await images.pull(volume.image.reference)
        request = proto.CreateActorTemplateRequest(actor_template=template)
        try:
            created = await session.call(session.control.CreateActorTemplate, request, repeatable=exist_ok)
        except errors.AlreadyExists:
            if not exist_ok:
                raise
            created = await self.get(name)
        return await self._built(created, timeout) if wait else created

    async def wait(self, name: str, timeout: _values.Duration | None = None) -> proto.ActorTemplate:
        """Waits until its golden snapshot is ready, if it is to have one."""
        return await self._built(await self.get(name), timeout)

    async def _built(
        self, template: proto.ActorTemplate, timeout: _values.Duration | None
    ) -> proto.ActorTemplate:
        name, began = f"{template.metadata.atespace}/{template.metadata.name}", time.monotonic()
        while template.snapshot_config.golden_snapshot_config.mode != proto.GOLDEN_SNAPSHOT_MODE_DISABLED:
            golden, waited = template.status.golden_snapshot_status, time.monotonic() - began
            if golden.error_message:
                raise errors.GoldenFailed(f"template {name} has no golden snapshot: {golden.error_message}")
            if golden.HasField("golden_tag"):
                break
            if timeout is not None and waited >= _values.seconds(timeout):
                raise errors.DeadlineExceeded(
                    f"template {name} is not ready: {golden.progress.phase or 'queued'}"
                )
            # The API has no watch on templates. This adds at most a twentieth to the wait.
            await io.sleep(min(0.005 + waited / 20, LONGEST_POLL_SECONDS))
            template = await self.get(name)
        return template
