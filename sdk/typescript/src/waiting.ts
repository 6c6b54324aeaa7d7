/** Waits with a limit. */

import { DeadlineExceededError } from "./errors.js";
import type { Abortable } from "./grpc/stub.js";
import { type Duration, milliseconds } from "./units.js";

/** A longer timer would fire at once. */
const LONGEST_TIMER_MS = 2 ** 31 - 1;

export interface WaitOptions extends Abortable {
  /** Then the wait throws DeadlineExceededError. No limit by default. */
  timeout?: Duration | undefined;
}

export async function waitWithin<T>(
  { signal, timeout }: WaitOptions,
  what: string,
  wait: (options: Abortable) => Promise<T>,
): Promise<T> {
  if (timeout === undefined) return wait({ signal });
  const deadline = performance.now() + milliseconds(timeout);
  const controller = new AbortController();
  using _ = follow(signal, controller);
  let timer: NodeJS.Timeout | undefined;
  const check = () => {
    const left = deadline - performance.now();
    if (left > 0) timer = setTimeout(check, Math.min(left, LONGEST_TIMER_MS));
    else controller.abort(new DeadlineExceededError(`timed out waiting for ${what}`));
  };
  check();
  return await wait({ signal: controller.signal }).finally(() => clearTimeout(timer));
}

/** Aborts a controller when `leader` does. AbortSignal.any would leave something on a long-lived leader. */
export function follow(leader: AbortSignal | undefined, controller: AbortController): Disposable {
  const abort = () => controller.abort(leader?.reason);
  if (leader?.aborted) abort();
  leader?.addEventListener("abort", abort);
  return { [Symbol.dispose]: () => leader?.removeEventListener("abort", abort) };
}
