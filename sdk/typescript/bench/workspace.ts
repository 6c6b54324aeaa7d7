/** Commands, files, requests, logs and events. */

import { randomBytes } from "node:crypto";
import { createReadStream, createWriteStream, mkdirSync, readFileSync, writeFileSync } from "node:fs";
import { Agent, get, type IncomingMessage } from "node:http";
import { pipeline } from "node:stream/promises";

import { BULK, drain, first, type Setting, SLOW } from "./harness.js";

const MIB = 1 << 20;
const utf8 = (text: string) => Buffer.from(text);

export async function commands({ bench, client, actor, ref }: Setting): Promise<void> {
  const { workspace } = client.raw;
  const exec = (argv: string[], fields = {}) =>
    workspace.exec({ actor: ref, command: { argv: argv.map(utf8), ...fields } });
  await bench.compare(
    "exec, `true`",
    () => actor.exec(["true"]),
    () => drain(exec(["true"])),
    { rounds: 31 },
  );

  const size = bench.isTiny ? 1 : 8;
  const pour = ["head", "-c", `${size * MIB}`, "/dev/zero"];
  const collected = async () => {
    const pieces: Uint8Array[] = [];
    for await (const { event } of exec(pour)) if (event.case === "output") pieces.push(event.value.data);
    return Buffer.concat(pieces);
  };
  await bench.compare(`exec, ${size} MiB of output`, () => actor.exec(pour), collected, { rounds: BULK });
  await bench.compare(
    `spawn and output, ${size} MiB`,
    async () => drain((await actor.spawn(pour)).output()),
    () => drain(exec(pour)),
    { rounds: BULK },
  );

  const argv = ["sh", "-c", "cat >/dev/null"];
  await using sink = await actor.spawn(argv, { openInput: true });
  const target = { actor: ref, process: { pid: sink.pid } };
  await bench.compare(
    "process.write, a line",
    () => sink.write("line\n"),
    () => workspace.sendInput([{ ...target, data: utf8("line\n") }]),
  );
  const input = Buffer.alloc(size * MIB);
  await bench.compare(
    `process.write, ${size} MiB`,
    () => sink.write(input),
    () => workspace.sendInput(messages(target, split(input), false)),
    { rounds: BULK },
  );
  await bench.compare(
    "process.signal",
    () => sink.signal("SIGCONT"),
    () => workspace.signal({ ...target, signal: 18 }),
  );
  await bench.compare(
    "attach",
    () => actor.attach(sink.pid),
    () => first(workspace.attach(target)),
    { rounds: SLOW },
  );
  await bench.compare(
    "processes",
    () => actor.processes(),
    () => drain(workspace.listProcesses({ actor: ref })),
    {
      rounds: SLOW,
    },
  );
}

export async function files({ bench, client, actor, ref, scratch }: Setting): Promise<void> {
  const [{ workspace }, { files }] = [client.raw, actor];
  const at = (path: string) => ({ actor: ref, path: utf8(path) });
  const chunks = async function* (path: string) {
    for await (const { data } of workspace.readFile(at(path))) yield data;
  };
  const read = async (path: string) => {
    const pieces: Uint8Array[] = [];
    for await (const data of chunks(path)) pieces.push(data);
    return Buffer.concat(pieces);
  };
  const small = randomBytes(1024);
  await bench.compare(
    "files.write, 1 KiB",
    () => files.write("/small", small),
    () => workspace.writeFile([{ ...at("/small"), data: small, last: true }]),
  );
  await bench.compare(
    "files.read, 1 KiB",
    () => files.read("/small"),
    () => read("/small"),
  );
  await bench.compare(
    "files.stat",
    () => files.stat("/small"),
    () => workspace.statFile(at("/small")),
  );
  await bench.compare(
    "files.mkdir, move and remove",
    async () => {
      await files.mkdir("/a");
      await files.move("/a", "/b");
      await files.remove("/b");
    },
    async () => {
      await workspace.makeDirectory(at("/a"));
      await workspace.moveFile({ ...at("/a"), destination: utf8("/b") });
      await workspace.removeFile(at("/b"));
    },
    { rounds: 31 },
  );
  await bench.compare(
    "files.watch",
    async () => (await files.watch("/tmp")).close(),
    () => first(workspace.watchFiles(at("/tmp"))),
    { rounds: SLOW },
  );

  const [size, lesser, count] = bench.isTiny ? [1, 1, 2] : [256, 32, 200];
  const rounds = BULK;
  const [big, local] = [Buffer.alloc(size * MIB, small), `${scratch}/big`];
  const clear = () => actor.exec("rm -rf /big /tree");
  writeFileSync(local, big.subarray(0, lesser * MIB));
  await bench.compare(
    `files.write, ${size} MiB`,
    () => files.write("/big", big),
    () => workspace.writeFile(messages(at("/big"), split(big))),
    { rounds, before: clear },
  );
  await bench.compare(
    `files.stream, ${size} MiB`,
    () => drain(files.stream("/big")),
    () => drain(chunks("/big")),
    {
      rounds,
    },
  );
  await bench.compare(
    `files.upload, ${lesser} MiB`,
    () => files.upload(local, "/big"),
    () => workspace.writeFile(messages(at("/big"), createReadStream(local, { highWaterMark: MIB }))),
    { rounds, before: clear },
  );
  await bench.compare(
    `files.read, ${lesser} MiB`,
    () => files.read("/big"),
    () => read("/big"),
    { rounds },
  );
  await bench.compare(
    `files.download, ${lesser} MiB`,
    () => files.download("/big", local),
    () => pipeline(chunks("/big"), createWriteStream(local)),
    { rounds },
  );

  const tree = `${scratch}/tree`;
  mkdirSync(tree);
  for (let name = 0; name < count; name++) writeFileSync(`${tree}/${name}`, small);
  await files.upload(tree, "/tree");
  const archive: Uint8Array[] = [];
  await drain(workspace.readArchive(at("/tree/.")), ({ data }) => archive.push(data));
  await bench.compare(
    `files.upload, ${count} files (raw: a ready archive)`,
    () => files.upload(tree, "/tree"),
    () => workspace.writeArchive(messages(at("/tree"), archive)),
    { rounds, before: clear },
  );
  await bench.compare(
    `files.download, ${count} files (raw: not unpacked)`,
    () => files.download("/tree", tree),
    () => drain(workspace.readArchive(at("/tree/."))),
    { rounds },
  );
  await bench.compare(
    `files.list, ${count}`,
    () => files.list("/tree"),
    () => drain(workspace.listFiles(at("/tree"))),
    {
      rounds: SLOW,
    },
  );
  await clear();
}

export async function http({ bench, actor }: Setting): Promise<void> {
  const { gateway, token_file } = JSON.parse(readFileSync(process.env.HIBERNAL_CONFIG ?? "", "utf8"));
  const headers = {
    "hibernal-token": readFileSync(token_file, "utf8").trim(),
    "ate-target-actor": `${actor}`,
  };
  const agent = new Agent({ keepAlive: true });
  const raw = async (path: string) => {
    bench.calls++;
    const request = get(gateway + path, { agent, headers });
    await drain(
      await new Promise<IncomingMessage>((resolve, reject) =>
        request.on("response", resolve).on("error", reject),
      ),
    );
  };
  await bench.compare(
    "fetch (raw: node:http)",
    async () => (await actor.fetch("/")).text(),
    () => raw("/"),
  );

  const size = bench.isTiny ? 1 : 32;
  await actor.exec(`mkdir -p /srv && head -c ${size * MIB} /dev/zero >/srv/bulk`, { check: true });
  await bench.compare(
    `fetch, ${size} MiB`,
    async () => drain((await actor.fetch("/bulk")).body!),
    () => raw("/bulk"),
    {
      rounds: BULK,
    },
  );
  await actor.files.remove("/srv/bulk");
}

export async function journals({ bench, client, template, ref }: Setting): Promise<void> {
  const { hibernal } = client.raw;
  const [lines, events] = bench.isTiny ? [100, 2] : [50_000, 100];
  const post = "busybox wget -q -O /dev/null --post-data done http://169.254.17.1/events";
  const command = `seq ${lines}; for _ in $(seq ${events}); do ${post}; done`;
  await using job = await client.launch({ image: template.containers[0]!.image, command });
  if ((await job.wait()) !== 0) throw new Error("the job could not post its events");
  const it = { actor: { ...ref, name: job.name } };
  await bench.compare(
    `logs, ${lines} lines`,
    () => drain(job.logs()),
    () => drain(hibernal.streamLogs(it)),
    {
      rounds: SLOW,
    },
  );
  await bench.compare(
    `events, ${events}`,
    () => drain(job.events()),
    () => drain(hibernal.streamEvents(it)),
    {
      rounds: SLOW,
    },
  );
  await bench.compare(
    "wait, already done",
    () => job.wait(),
    () => first(hibernal.watchActors(it.actor)),
  );
}

function* split(data: Uint8Array): Generator<Uint8Array> {
  for (let start = 0; start < data.length; start += MIB) yield data.subarray(start, start + MIB);
}

async function* messages(
  head: object,
  pieces: Iterable<Uint8Array> | AsyncIterable<Uint8Array>,
  last = true,
) {
  yield head;
  for await (const data of pieces) yield { data };
  yield { last };
}
