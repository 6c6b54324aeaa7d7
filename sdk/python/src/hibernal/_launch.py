"""From the arguments of `launch` and `fork` to requests."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal, TypedDict

from . import _egress, _manifest, _values, proto
from ._egress import Inject as Inject
from ._values import AnyPath, Duration, Size
from .errors import InvalidArgument

#: A string is run by /bin/sh.
Command = str | Sequence[AnyPath]

_ON_CRASH = {"stay": proto.ON_CRASH_STAY, "recover": proto.ON_CRASH_RECOVER}
_ON_NODE_LOSS = {"wait": proto.ON_NODE_LOSS_WAIT, "fail_over": proto.ON_NODE_LOSS_FAIL_OVER}
_IMAGE_ONLY = ("command", "env", "cpus", "memory", "disk")
# Well inside the server's limits on one request.
_BATCH_ACTORS = 2000
_BATCH_BYTES = 1 << 20


@dataclass(frozen=True, kw_only=True)
class Policy:
    """What the server does to an actor unasked. None leaves a field to the template, and 0 means never."""

    freeze_after: Duration | None = None
    suspend_after: Duration | None = None
    delete_after: Duration | None = None
    checkpoint_every: Duration | None = None
    keep_snapshots: int | None = None
    on_crash: Literal["stay", "recover"] | None = None
    on_node_loss: Literal["wait", "fail_over"] | None = None

    def record(self) -> proto.Policy:
        return proto.Policy(
            freeze_after=_values.duration(self.freeze_after),
            suspend_after=_values.duration(self.suspend_after),
            delete_after=_values.duration(self.delete_after),
            checkpoint_every=_values.duration(self.checkpoint_every),
            keep_snapshots=self.keep_snapshots,
            on_crash=_values.choice("on_crash", self.on_crash, _ON_CRASH) if self.on_crash else None,
            on_node_loss=(
                _values.choice("on_node_loss", self.on_node_loss, _ON_NODE_LOSS)
                if self.on_node_loss
                else None
            ),
        )


@dataclass(frozen=True)
class Clone:
    """It has its source's labels, parameters and annotations, with these over them."""

    name: str | None = None
    labels: Mapping[str, str] | None = None
    parameters: Mapping[str, str] | None = None
    annotations: Mapping[str, str] | None = None


class LaunchOptions(TypedDict, total=False):
    template: str | None
    tag: str | None
    image: str | None
    command: Command | None
    env: Mapping[str, str] | None
    cpus: float | None
    memory: Size | None
    disk: Size | None
    labels: Mapping[str, str] | None
    parameters: Mapping[str, str] | None
    annotations: Mapping[str, str] | None
    policy: Policy | None
    allow: Sequence[str] | None
    secrets: Sequence[Inject] | None
    egress: Sequence[Mapping[str, Any]] | None
    public_ports: Sequence[int] | None
    idempotency_key: str | None


class LaunchSpec(LaunchOptions, total=False):
    """The arguments of `launch`."""

    name: str | None


def argv(command: Command) -> list[bytes]:
    words = ["/bin/sh", "-c", command] if isinstance(command, str) else command
    return [_values.encode(word) for word in words]


def request(spec: LaunchSpec, atespace: str) -> proto.LaunchActorRequest:
    if unknown := spec.keys() - LaunchSpec.__optional_keys__:
        raise InvalidArgument(f"launch has no argument {min(unknown)!r}")
    template, tag, image, policy = (
        spec.get("template"),
        spec.get("tag"),
        spec.get("image"),
        spec.get("policy"),
    )
    if sum(map(bool, (template, tag, image))) != 1:
        raise InvalidArgument("launch takes exactly one of template, tag and image")
    if not image and (misplaced := [it for it in _IMAGE_ONLY if spec.get(it) is not None]):
        raise InvalidArgument(f"{misplaced[0]} goes only with image; a template has its own")
    actor = proto.Actor(
        metadata=proto.ResourceMetadata(atespace=atespace, name=spec.get("name")),
        actor_template=_values.reference(template, atespace) if template else None,
        source_tag=_values.reference(tag, atespace) if tag else None,
        policy=policy.record() if policy else None,
        public_ports=spec.get("public_ports"),
        labels=_values.strings("labels", spec.get("labels")),
        parameters=_values.strings("parameters", spec.get("parameters")),
        annotations=_values.strings("annotations", spec.get("annotations")),
    )
    return proto.LaunchActorRequest(
        actor=actor,
        egress_policy=_egress_policy(spec, atespace),
        image=_from_image(image, spec) if image else None,
        idempotency_key=spec.get("idempotency_key") or _values.random_key(),
    )


def _egress_policy(spec: LaunchSpec, atespace: str) -> proto.EgressPolicyTemplate | None:
    allow, secrets, written = spec.get("allow"), spec.get("secrets"), spec.get("egress")
    if allow is None and secrets is None and written is None:
        return None
    if not spec.get("image") and any(it.env for it in _values.several("secrets", secrets or ())):
        raise InvalidArgument("an Inject's env goes only with image; set the variable in the template")
    rules = _egress.rules(_values.several("allow", allow or ()), secrets or (), atespace)
    rules += [_manifest.fill(proto.EgressRule(), it, f"egress[{n}]") for n, it in enumerate(written or ())]
    return proto.EgressPolicyTemplate(rules=rules)


def _from_image(image: str, spec: LaunchSpec) -> proto.FromImage:
    env = {it.env: _egress.PLACEHOLDER for it in spec.get("secrets") or () if it.env}
    env.update(_values.strings("env", spec.get("env")))
    cpus, memory, disk = spec.get("cpus"), spec.get("memory"), spec.get("disk")
    limits = proto.Resources(
        cpu_millicores=1000 if cpus is None else round(cpus * 1000),
        memory_bytes=_values.size("1Gi" if memory is None else memory),
        disk_bytes=_values.size(disk or 0),
    )
    return proto.FromImage(
        reference=image,
        limits=None if cpus is None and memory is None and disk is None else limits,
        command=[_values.decode(word) for word in argv(spec.get("command") or ())],
        # In order, so that the same settings share a template.
        env=[proto.EnvVar(name=name, value=value) for name, value in sorted(env.items())],
    )


def batches(requests: Iterable[proto.LaunchActorRequest]) -> Iterator[dict[int, proto.LaunchActorRequest]]:
    """Each request is under its place in the whole."""
    batch: dict[int, proto.LaunchActorRequest] = {}
    size = 0
    for index, each in enumerate(requests):
        batch[index] = each
        size += each.ByteSize()
        if len(batch) == _BATCH_ACTORS or size >= _BATCH_BYTES:
            yield batch
            batch, size = {}, 0
    if batch:
        yield batch


def clones(wanted: int | Iterable[str | Clone], source: str) -> list[proto.Clone]:
    each = [Clone()] * wanted if isinstance(wanted, int) else _values.several("clones", wanted)
    return [
        proto.Clone(
            name=it.name or f"{source[:52].rstrip('-')}-{_values.random_key()[:10]}",
            labels=_values.strings("labels", it.labels),
            parameters=_values.strings("parameters", it.parameters),
            annotations=_values.strings("annotations", it.annotations),
        )
        for it in (Clone(it) if isinstance(it, str) else it for it in each)
    ]
