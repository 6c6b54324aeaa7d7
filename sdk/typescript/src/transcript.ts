import { InternalError } from "./errors.js";
import type { Abortable } from "./grpc/stub.js";
import type { Process, ProcessEvent } from "./proto.js";
import { follow } from "./waiting.js";

type Events = AsyncGenerator<ProcessEvent, void>;

/** An Exec or Attach call that has got to `started`. Its opener and its reader each have a signal. */
export class Transcript {
  private constructor(
    readonly started: Process,
    private readonly events: Events,
    private readonly controller: AbortController,
  ) {}

  static async open({ signal }: Abortable, call: (options: Abortable) => Events): Promise<Transcript> {
    const controller = new AbortController();
    using _ = follow(signal, controller);
    const events = call({ signal: controller.signal });
    const event = (await events.next()).value?.event;
    if (event?.case === "started") return new Transcript(event.value, events, controller);
    await events.return();
    throw new InternalError("the server did not say that the command had started");
  }

  async *read({ signal }: Abortable): Events {
    using _ = follow(signal, this.controller);
    yield* this.events;
  }

  close(): void {
    void this.events.return();
  }
}
