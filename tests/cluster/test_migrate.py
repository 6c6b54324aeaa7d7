"""`hibernal migrate`, from a real `hibernal up` to a real cluster."""

import subprocess

from rig.access import User, bind
from rig.api import Api, names, ref, refused
from rig.egress import Agent, bearer, http, store_secret
from rig.paths import BINARY
from rig.server import environment
from rig.snapshots import flipped, is_stored, uri
from rig.stores import Bucket, Directory
from rig.waiting import PATIENCE, until

PREVIEW = [("ate-preview-allowed", "true")]


def migrate(server, cluster, **flags):
    flags = {
        "data-dir": server.data_dir,
        "database": cluster.database,
        "storage": cluster.store.url,
        "credentials-dir": cluster.credentials,
    } | flags
    command = [BINARY, "migrate", *(f"--{name}={value}" for name, value in flags.items())]
    env = environment(cluster.store.env)
    return subprocess.run(command, env=env, capture_output=True, text=True, check=False, timeout=PATIENCE)


def assert_refused(done, phrase):
    assert done.returncode == 1, done.stderr
    assert phrase in done.stderr


def contents(*directories):
    return {file: file.read_bytes() for it in directories for file in it.iterdir() if file.is_file()}


def test_an_installation_moves_whole_and_its_source_stays_whole(
    site, new_cluster, start_server, tmp_path, origin, runsc
):
    """Both use the same prefix of the same bucket, which is when each could harm the other."""
    cluster = new_cluster(start=False, node_flags=("--egress-allow-private", origin.address))
    store, own_directory = cluster.store, Directory(tmp_path / "own")
    own_bucket = Bucket(site.seaweedfs)
    cluster.on_close(own_bucket.close)
    places = ("--storage", store.url, "--allow-storage", own_directory.url, "--allow-storage", own_bucket.url)
    # The script round runsc is a runtime that the cluster lacks, and a small one.
    flags = ("--runsc", runsc.path, "--preview", "ALL", "--pool-memory", "0")
    server = start_server(*places, *flags, env=store.env)
    space = server.shared

    def keeping_snapshots_in(place):
        spec = space.spec(golden=False)
        spec["snapshot_config"]["storage_location"] = place.url
        return space.actor(server.api.CreateActorTemplate(actor_template=spec, headers=PREVIEW))

    template = space.template(space.shell("echo golden >/root/base"))
    actors = {
        "stored": space.actor(template),
        "in-a-bucket": keeping_snapshots_in(own_bucket),
        "in-a-directory": keeping_snapshots_in(own_directory),
    }
    for word, actor in actors.items():
        actor.mark(word)
        actor.suspend("SYNCHRONOUS")
    tag = actors["stored"].tag()
    user = User(server)
    bind(space, editor=[user.name])
    secret = store_secret(space, "the-old-secret")
    Agent.of(actors["stored"]).allow(http(origin, inject=bearer(secret)))

    assert_refused(migrate(server, cluster), "another server")
    pending = actors["pending"] = space.actor(template)
    pending.mark("pending")
    server.kill()
    assert_refused(migrate(server, cluster), "sandboxes")
    server.start()
    with store.outage():
        assert not is_stored(pending.suspend().actor.status.snapshots[-1])
        until(lambda: not server.sandboxes(), "its sandbox to go")
        server.kill()
    server.config_file.unlink()
    source = contents(server.data_dir, server.data_dir / "outbox")
    originals = store.sizes()
    assert server.outbox()

    pack = next(name for name in originals if actors["stored"].uid in name and "pack" in name)
    whole = store.read(pack)
    store.write(pack, flipped(whole))
    assert_refused(migrate(server, cluster), f"{pack} is damaged")
    assert cluster.query("SELECT name FROM actors") == []
    store.write(pack, whole)
    done = migrate(server, cluster)
    assert done.returncode == 0, done.stderr
    assert own_directory.url in done.stderr
    assert contents(server.data_dir, server.data_dir / "outbox") == source
    assert store.sizes().items() > originals.items()

    assert_refused(migrate(server, cluster), "not empty")
    assert_refused(migrate(server, cluster, database=site.postgres.new_database()), "already")

    # The old server still works, and collects all that it has.
    server.start()
    assert pending.marks() == ["pending"] * 3
    space.empty()
    until(lambda: not store.sizes(f"{store.url}/atespaces/"), "the old server's objects to go")
    until(lambda: not own_bucket.sizes(f"{own_bucket.url}/atespaces/"), "those of the template to go")
    server.stop()

    cluster.start()
    assert (cluster.ca, cluster.token) == (server.ca, server.token)
    assert names(cluster.api.ListWorkers().workers) == [cluster.nodes[0].name]
    for word, actor in actors.items():
        actor.server = cluster
        place = own_bucket if word == "in-a-bucket" else store
        assert actor.marks() == [word] * 3
        assert uri(actor.suspend("SYNCHRONOUS").actor.status.snapshots[-1]).startswith(place.url)
    assert pending.sh("cat /root/base") == "golden"

    space.server = cluster
    assert space.actor(template).sh("cat /root/base") == "golden"
    assert space.actor(template, source_tag=ref(tag)).marks() == ["stored"] * 3
    assert space.launch(image={"reference": "localhost/static"}).run("echo hello") == "hello"
    actors["stored"].sh(f"wget -qO- --header 'Authorization: Bearer placeholder' {origin.http}/")
    assert origin.last.headers["authorization"] == "Bearer the-old-secret"
    as_user = Api(cluster.controls[0].api_address, cluster.ca, user.bearer)
    assert as_user.GetActor(actor=pending.ref).metadata.uid == pending.uid
    with refused("PERMISSION_DENIED"):
        as_user.CreateAtespace(atespace={"metadata": {"name": "not-theirs"}})

    space.empty()
    until(lambda: not store.sizes(f"{store.url}/migrated/atespaces/"), "the cluster to collect its copies")


def test_a_source_or_a_target_that_will_not_do_is_refused(new_cluster, start_server, tmp_path, runsc):
    cluster, server = new_cluster(start=False), start_server("--runsc", runsc.path)
    server.stop()
    assert_refused(migrate(server, cluster, **{"data-dir": tmp_path / "typo"}), "holds no installation")
    assert not (tmp_path / "typo").exists()
    assert_refused(migrate(server, cluster, **{"key-file": tmp_path / "typo"}), "typo")
    with cluster.store.outage():
        assert_refused(migrate(server, cluster), "cannot reach")
    subprocess.run([BINARY, "init", cluster.credentials], check=True)
    assert_refused(migrate(server, cluster), "another installation")
