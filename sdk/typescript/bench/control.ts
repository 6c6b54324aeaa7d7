/** Start-up, records and the lifecycle. */

import { execFileSync } from "node:child_process";
import { setTimeout as sleep } from "node:timers/promises";

import { Client, proto } from "hibernal";

import { BULK, drain, first, type Setting, SLOW } from "./harness.js";

const FORK_LIMIT = 1000;

export async function starting({ bench, ref }: Setting): Promise<void> {
  const importing =
    (...names: string[]) =>
    async () => {
      const script = `const [cpu, start] = [process.cpuUsage(), performance.now()];
      for (const url of ${JSON.stringify(names.map((name) => import.meta.resolve(name)))}) await import(url);
      const [ms, { user, system }] = [performance.now() - start, process.cpuUsage(cpu)];
      console.log(JSON.stringify({ ms, cpuMs: (user + system) / 1000, calls: 0 }));`;
      return JSON.parse(execFileSync(process.execPath, ["--input-type=module", "--eval", script]).toString());
    };
  await bench.alternate(
    "import (raw: the generated code and node:http2)",
    importing("hibernal"),
    importing("hibernal/proto", "node:http2"),
    SLOW,
  );

  const connected = (call: (client: Client) => Promise<unknown>) => async () => {
    using client = new Client({ atespace: ref.atespace, propagate: () => bench.calls++ });
    await call(client);
  };
  await bench.compare(
    "connect and get",
    connected((client) => client.get(ref.name)),
    connected(({ raw }) => raw.control.getActor({ actor: ref })),
    { rounds: SLOW },
  );
}

export async function resources({ bench, client, template, ref }: Setting): Promise<void> {
  const { control, hibernal } = client.raw;
  const { atespace } = ref;
  const named = (name: string) => ({ atespace, name });
  await bench.compare(
    "whoami",
    () => client.whoami(),
    () => hibernal.signIn({}),
  );

  const name = `${atespace}-extra`;
  await bench.compare(
    "atespaces.create and delete",
    () => client.atespaces.create(name).then(() => client.atespaces.delete(name)),
    () =>
      control
        .createAtespace({ atespace: { metadata: { name } } })
        .then(() => control.deleteAtespace({ atespace: { name } })),
    { rounds: SLOW },
  );

  const secret = { secret: { metadata: named("key") }, value: Buffer.from("value") };
  const setSecret = () => client.secrets.set("key", "value");
  await bench.compare("secrets.set, new", setSecret, () => hibernal.createSecret(secret), {
    rounds: SLOW,
    after: () => client.secrets.delete("key"),
  });
  await setSecret();
  await bench.compare("secrets.set, again", setSecret, () => hibernal.updateSecret(secret), { rounds: SLOW });

  await bench.compare(
    "templates.get",
    () => client.templates.get("web"),
    () => control.getActorTemplate({ actorTemplate: named("web") }),
  );
  await bench.compare(
    "templates.list",
    () => drain(client.templates.list()),
    () => control.listActorTemplates({ atespace }),
  );
  const copy = { ...template, status: undefined, metadata: { ...template.metadata!, name: "copy" } };
  const { containers, resources } = template;
  await bench.compare(
    "templates.create, to its golden (raw: polls every 5 ms)",
    () => client.templates.create(copy),
    async () => {
      let made = await control.createActorTemplate({
        actorTemplate: { metadata: named("copy"), containers, resources },
      });
      while (!made.status?.goldenSnapshotStatus?.goldenTag) {
        if (made.status?.goldenSnapshotStatus?.errorMessage) throw new Error("the golden build failed");
        await sleep(5);
        made = await control.getActorTemplate({ actorTemplate: named("copy") });
      }
    },
    { rounds: BULK, after: () => client.templates.delete("copy") },
  );
  const reference = containers[0]!.image;
  await bench.compare(
    "images.pull, already there",
    () => client.images.pull(reference),
    () => drain(hibernal.pullImage({ reference })),
    { rounds: SLOW },
  );
}

export async function lifecycle(setting: Setting): Promise<void> {
  await oneActor(setting);
  await manyActors(setting);
}

async function oneActor({ bench, client, actor, ref }: Setting): Promise<void> {
  const { control, hibernal } = client.raw;
  const [it, rounds] = [{ actor: ref }, SLOW];
  const [resume, suspend] = [() => actor.resume(), () => actor.suspend()];
  await bench.compare(
    "get",
    () => client.get(ref.name),
    () => control.getActor(it),
  );
  await bench.compare(
    "link",
    () => actor.link(),
    () => hibernal.createActorLink(it),
  );
  await bench.compare(
    "hold",
    () => actor.hold("1s"),
    () => hibernal.holdActor({ ...it, name: "sdk", duration: { seconds: 1n } }),
  );
  await bench.compare(
    "update (raw: get and update)",
    () => actor.update({ annotations: { a: "1" } }),
    async () => control.updateActor({ actor: { ...(await control.getActor(it)), annotations: { a: "2" } } }),
    { rounds },
  );
  await bench.compare(
    "waitFor, already so",
    () => actor.waitFor("running"),
    () => first(hibernal.watchActors(ref)),
  );
  await bench.compare("suspend", suspend, () => control.suspendActor(it), { rounds, after: resume });
  await bench.compare("resume", resume, () => control.resumeActor(it), { rounds, before: suspend });
  await bench.compare(
    "checkpoint",
    () => actor.checkpoint(),
    () => hibernal.checkpointActor(it),
    { rounds },
  );
  let generation = 0;
  const findNewest = async () => {
    generation = Math.max(...(await actor.refresh()).record.status!.snapshots.map((it) => it.generation));
  };
  await bench.compare(
    "rollBack",
    () => actor.rollBack(generation),
    () => hibernal.rollBackActor({ ...it, generation }),
    { rounds, before: findNewest },
  );
  await bench.compare(
    "revert",
    () => actor.revert(),
    () => control.revertActor(it),
    { rounds },
  );
  const tag = { metadata: { ...ref, name: "tag" }, sourceActor: ref, scope: proto.TagScope.ATESPACE };
  await bench.compare(
    "tag",
    () => actor.tag("tag"),
    () => control.createTag({ tag, live: true }),
    {
      rounds,
      after: () => client.tags.delete("tag"),
    },
  );

  const other = { ...ref, name: "other" };
  const deleteOther = () => control.deleteActor({ actor: other });
  await bench.compare(
    "fork",
    () => actor.fork(["other"]),
    () => hibernal.forkActor({ ...it, names: ["other"] }),
    { rounds, after: deleteOther },
  );
  let doomed = actor;
  await bench.compare("delete", () => doomed.delete(), deleteOther, {
    rounds,
    before: async () => ([doomed] = await actor.fork(["other"])),
  });
  await bench.compare(
    "launch",
    () => client.launch({ name: "other", template: "web" }),
    () => hibernal.launchActor({ actor: { metadata: other, actorTemplate: { ...ref, name: "web" } } }),
    // Or the one that goes second would find no spare.
    { rounds, before: () => sleep(bench.isTiny ? 0 : 200), after: deleteOther },
  );
}

async function manyActors({ bench, client, actor, ref }: Setting): Promise<void> {
  const { control, hibernal } = client.raw;
  const { atespace } = ref;
  const [labels, rounds] = [{ crowd: "yes" }, BULK];
  const selection = { atespace, selector: { matchLabels: labels } };
  const deleteAll = () => client.deleteActors(labels);
  const [few, some, many] = bench.isTiny ? [1, 1, 2] : [4, 50, 2000];
  const launch = { actor: { metadata: { atespace }, actorTemplate: { atespace, name: "web" }, labels } };
  await bench.compare(
    `launchMany, ${few}`,
    () => drain(client.launchMany(Array(few).fill({ template: "web", labels }))),
    () => drain(hibernal.launchActors({ actors: Array(few).fill(launch) })),
    { rounds, after: deleteAll },
  );
  const fork = (count: number) => actor.fork(Array(count).fill({ labels }));
  await bench.compare(`deleteActors, ${some}`, deleteAll, () => drain(hibernal.deleteActors(selection)), {
    rounds,
    before: () => fork(some),
  });

  for (let left = many; left > 0; left -= FORK_LIMIT) await fork(Math.min(left, FORK_LIMIT));
  const listAll = async () => {
    for (let pageToken: string | undefined; pageToken !== "";) {
      pageToken = (await control.listActors({ atespace, options: { pageToken } })).nextPageToken;
    }
  };
  await bench.compare(`actors, ${many}`, () => drain(client.actors()), listAll, { rounds: SLOW });
  await bench.compare(
    `watch, ${many} present`,
    () => first(client.watch(), ({ kind }) => kind === "synced"),
    () => first(hibernal.watchActors({ atespace }), ({ kind }) => kind === proto.ChangeKind.SYNCED),
    { rounds: SLOW },
  );
  await deleteAll();
}
