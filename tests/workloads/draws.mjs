// Usage: node draws.mjs PORT
//
// Answers with a value from each generator, and knows nothing of snapshots. A worker serves the next port.
import { Buffer } from "node:buffer";
import { generateKeyPairSync, randomBytes, randomInt, randomUUID, webcrypto } from "node:crypto";
import { once } from "node:events";
import { createServer } from "node:http";
import { argv, stdout } from "node:process";
import { promisify } from "node:util";
import { Worker, isMainThread, parentPort, workerData } from "node:worker_threads";

const hex = (bytes) => Buffer.from(bytes).toString("hex");

async function draw() {
  const webKey = await webcrypto.subtle.generateKey({ name: "AES-GCM", length: 128 }, true, ["encrypt"]);
  return {
    "Math.random": Math.random(),
    randomBytes: hex(randomBytes(16)),
    randomUUID: randomUUID(),
    randomInt: randomInt(2 ** 47),
    "randomInt, later": await promisify(randomInt)(-(2 ** 46), 2 ** 46),
    generateKeyPairSync: generateKeyPairSync("x25519").privateKey.export({ format: "jwk" }).d,
    "webcrypto.randomUUID": webcrypto.randomUUID(),
    getRandomValues: hex(webcrypto.getRandomValues(new Uint8Array(16))),
    "subtle.generateKey": hex(await webcrypto.subtle.exportKey("raw", webKey)),
  };
}

const port = workerData ?? Number(argv[2]);
// The first draw seeds each generator and fills each cache.
await draw();
if (isMainThread) await once(new Worker(argv[1], { workerData: port + 1 }), "message");
createServer(async (request, response) => {
  response.end(JSON.stringify(request.url === "/" ? await draw() : {}));
}).listen(port, () => (isMainThread ? stdout.write("ready\n") : parentPort.postMessage("ready")));
