// Calls to the server, and the session that they are made in. All tabs share it.

const SESSION = "session";

export class ApiError extends Error {
  /**
   * @param {string} code A gRPC code, such as NotFound.
   * @param {string} message
   */
  constructor(code, message) {
    super(message);
    this.code = code;
  }
}

/** @type {(error: unknown, ...codes: string[]) => boolean} */
export const hasCode = (error, ...codes) => error instanceof ApiError && codes.includes(error.code);

/** @type {(error: unknown) => string} */
export const explain = (error) => (error instanceof Error ? error.message : String(error));

export const hasSession = () => localStorage.getItem(SESSION) !== null;

/** @param {(reason: string) => void} listener Called when a session ends, or another tab changes it. */
export function onSessionChange(listener) {
  addEventListener("storage", () => listener(""));
  addEventListener("sessionend", (event) => listener(/** @type {CustomEvent<string>} */ (event).detail));
}

/** @param {string} reason */
function forgetSession(reason) {
  localStorage.removeItem(SESSION);
  dispatchEvent(new CustomEvent("sessionend", { detail: reason }));
}

/**
 * @param {string} route
 * @param {unknown} [body]
 * @param {{bearer?: string, signal?: AbortSignal, keepalive?: boolean}} options
 */
export async function send(route, body, { bearer, ...options } = {}) {
  const session = localStorage.getItem(SESSION);
  const headers = { authorization: `Bearer ${bearer ?? session}` };
  const unreachable = () => new ApiError("Unavailable", "cannot reach the server");
  const request = { method: "POST", headers, body: JSON.stringify(body), ...options };
  const response = await fetch(`/api/${route}`, request).catch(() => Promise.reject(unreachable()));
  if (response.ok) return response;
  const { code, message } = await response.json().catch(unreachable);
  const isCurrent = !bearer && session !== null && session === localStorage.getItem(SESSION);
  if (code === "Unauthenticated" && isCurrent) forgetSession(message);
  throw new ApiError(code, message);
}

/** @type {(route: string, body?: unknown) => Promise<any>} */
export const post = async (route, body) => (await send(route, body)).json();

/** @type {(route: "sign-in" | "redeem", bearer: string) => Promise<void>} */
export async function beginSession(route, bearer) {
  const { session, user } = await (await send(route, undefined, { bearer })).json();
  const old = localStorage.getItem(SESSION);
  // Any user can make a link, and any page can lead here.
  const before = old && (await send("call/SignIn", { request: {} }, { bearer: old }).catch(() => null));
  const isAnother = before && ((await before.json()).user ?? "") !== user;
  const isKept = isAnother && !confirm(`Sign out, and go on as ${user || "the installation"}?`);
  if (old) await send("sign-out", undefined, { bearer: isKept ? session : old }).catch(() => {});
  if (!isKept) localStorage.setItem(SESSION, session);
}

export async function signOut() {
  await send("sign-out").catch(() => {});
  forgetSession("");
}

/** `fields` are those of the reply to keep. @type {(method: string, request?: object, fields?: string[]) => Promise<any>} */
export const call = (method, request = {}, fields = []) => post(`call/${method}`, { request, fields });

/** Null for what is not found. @type {(method: string, requests: object[], fields: string[]) => Promise<any[]>} */
export const callEach = (method, requests, fields) => post(`each/${method}`, { request: requests, fields });

/**
 * One page of a list.
 * @type {(method: string, key: string, request: object, fields: string[], pageToken: string) => Promise<[any[], string]>}
 */
export async function listPage(method, key, request, fields, pageToken) {
  const kept = ["nextPageToken", ...fields.map((field) => `${key}.${field}`)];
  const reply = await call(method, { ...request, options: { pageToken } }, kept);
  return [reply[key] ?? [], reply.nextPageToken ?? ""];
}

/** @type {(method: string, key: string, request: object, fields: string[]) => Promise<any[]>} */
export async function list(method, key, request, fields) {
  const all = [];
  let [items, token] = [/** @type {any[]} */ ([]), ""];
  do {
    [items, token] = await listPage(method, key, request, fields, token);
    all.push(...items);
  } while (token);
  return all;
}

/** @type {(atespace: string, name?: string) => Promise<Usage[]>} */
export const listUsage = async (atespace, name) => (await call("ListUsage", { atespace, name })).actors ?? [];

/** The server decides; this only hides what it would refuse. @type {(caller: Caller, atespace: string) => boolean} */
export const mayEdit = (caller, atespace) =>
  caller.globalRole === "owner" || ["owner", "editor"].includes(caller.atespaceRoles?.[atespace] ?? "");
