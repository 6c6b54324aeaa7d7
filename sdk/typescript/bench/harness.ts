import type { Actor, Client, proto } from "hibernal";

export interface Setting {
  bench: Bench;
  client: Client;
  template: proto.ActorTemplate;
  /** A running one. */
  actor: Actor;
  ref: { atespace: string; name: string };
  scratch: string;
}

type Step = () => unknown;

interface Options {
  rounds?: number;
  /** These two are not timed. */
  before?: Step;
  after?: Step;
}

export interface Sample {
  ms: number;
  cpuMs: number;
  calls: number;
}

/** How many rounds suit a call that takes about a millisecond, tens of them, and hundreds. */
export const [QUICK, SLOW, BULK] = [51, 5, 3];

export class Bench {
  /** The RPCs and requests that the client has made. */
  calls = 0;
  readonly #rows: string[][] = [];

  constructor(readonly isTiny: boolean) {}

  async compare(name: string, sdk: Step, raw: Step, { rounds = QUICK, before, after }: Options = {}) {
    const measure = (step: Step) => async (): Promise<Sample> => {
      await before?.();
      const [calls, cpu, start] = [this.calls, process.cpuUsage(), performance.now()];
      await step();
      const [ms, { user, system }] = [performance.now() - start, process.cpuUsage(cpu)];
      const sample = { ms, cpuMs: (user + system) / 1000, calls: this.calls - calls };
      await after?.();
      return sample;
    };
    await this.alternate(name, measure(sdk), measure(raw), rounds);
  }

  async alternate(name: string, sdk: () => Promise<Sample>, raw: () => Promise<Sample>, rounds: number) {
    const sides = [sdk, raw].map((take) => ({ take, samples: [] as Sample[] }));
    for (let round = 0; round < (this.isTiny ? 1 : rounds); round++) {
      // Neither always goes first.
      for (const { take, samples } of round % 2 ? sides.toReversed() : sides) samples.push(await take());
    }
    const p50s = (key: keyof Sample) => sides.map(({ samples }) => median(samples.map((it) => it[key])));
    const [ours = 0, theirs = 0] = p50s("ms");
    const times = [ours, theirs, ours / theirs, ...p50s("cpuMs")];
    this.#rows.push([name, ...times.map((it) => it.toFixed(it < 100 ? 2 : 0)), p50s("calls").join(" / ")]);
  }

  table(): string {
    const head = [
      "Call",
      "SDK p50, ms",
      "Raw p50, ms",
      "Ratio",
      "SDK CPU, ms",
      "Raw CPU, ms",
      "RPCs, SDK / raw",
    ];
    const rule = head.map((_, column) => (column ? "--:" : "---"));
    return [head, rule, ...this.#rows].map((row) => `| ${row.join(" | ")} |`).join("\n");
  }
}

function median(values: number[]): number {
  return values.toSorted((a, b) => a - b)[values.length >> 1]!;
}

export async function drain<T>(items: AsyncIterable<T>, each?: (item: T) => unknown): Promise<void> {
  for await (const item of items) if (each) await each(item);
}

export async function first<T>(items: AsyncIterable<T>, matches = (_: T) => true): Promise<T> {
  for await (const item of items) if (matches(item)) return item;
  throw new Error("the stream ended too soon");
}
