/** Where the server is, and how to trust it and be trusted. The command line has the same rules. */

import { existsSync, readFileSync } from "node:fs";
import { homedir } from "node:os";
import { isAbsolute, join } from "node:path";

import { ConfigError } from "./errors.js";

const DEFAULT_FILE = "/var/lib/hibernal/client.json";

export interface ConfigOptions {
  /** The path of a client.json. By default it is found as the command line finds it. */
  config?: string | undefined;
  /** The API's `HOST:PORT`. */
  endpoint?: string | undefined;
  token?: string | undefined;
  /** The PEM certificate of the server's CA. */
  caFile?: string | undefined;
  /** A PEM file with a client certificate's key and chain, to use in place of a token. */
  certFile?: string | undefined;
}

export interface Config {
  api: URL;
  /** Empty if the server has to be asked. */
  gateway: string;
  token: string | undefined;
  tls: { ca?: string; cert?: string; key?: string };
  /** Empty for the installation's own, or the host's. */
  serverName: string;
}

const FIELDS = ["api", "gateway", "ca_file", "token_file", "cert_file", "server_name"] as const;
type Saved = Partial<Record<(typeof FIELDS)[number], string>>;

export function loadConfig(options: ConfigOptions): Config {
  const hasCredential = options.token !== undefined || options.certFile !== undefined;
  const saved = usableSettings(options, hasCredential);
  const caFile = options.caFile ?? saved.ca_file;
  // A saved token would win over a certificate that is given here.
  const certFile = hasCredential ? options.certFile : saved.cert_file;
  const tokenFile = hasCredential ? undefined : saved.token_file;
  const token = (tokenFile ? read(tokenFile, "the token file") : options.token)?.trim();
  if (token !== undefined && !/^[!-~]+$/.test(token)) {
    throw new ConfigError(`${tokenFile ?? "the option `token`"} must hold the token and nothing else`);
  }
  return {
    api: apiUrl(options.endpoint ?? saved.api ?? ""),
    gateway: saved.gateway ?? "",
    token,
    tls: { ...(caFile && { ca: readPem(caFile, "CERTIFICATE") }), ...(certFile && identity(certFile)) },
    serverName: options.caFile ? "" : (saved.server_name ?? ""),
  };
}

/** Without the brackets of an IPv6 address. */
export function bareHost(url: URL): string {
  return url.hostname.replace(/^\[|\]$/g, "");
}

function usableSettings(options: ConfigOptions, hasCredential: boolean): Saved {
  const path = options.config ?? defaultPath();
  if (options.endpoint === undefined) return readSettings(path);
  if (hasCredential) {
    try {
      return { ca_file: readSettings(path).ca_file };
    } catch {
      return {};
    }
  }
  // This may be another installation, which must not be sent the saved token. Without a CA file of its
  // own it has to show a certificate that the saved server could have shown.
  if (options.caFile) throw new ConfigError("`endpoint` with `caFile` needs `token` or `certFile` too");
  return readSettings(path);
}

function defaultPath(): string {
  const { HIBERNAL_CONFIG: named, XDG_CONFIG_HOME: base = "" } = process.env;
  if (named) return named;
  const login = join(isAbsolute(base) ? base : join(homedir(), ".config"), "hibernal", "client.json");
  return existsSync(login) ? login : DEFAULT_FILE;
}

function readSettings(path: string): Saved {
  const text = read(path, "the settings in", ({ code }) =>
    code === "EACCES"
      ? "; run this as the user who started `hibernal up`, or with sudo"
      : "; run `sudo hibernal up` or `hibernal login URL`, or set HIBERNAL_CONFIG to a client.json",
  );
  try {
    const saved: Saved = JSON.parse(text);
    if (saved.api && FIELDS.every((field) => typeof (saved[field] ?? "") === "string")) return saved;
  } catch {
    // The parser's message would quote the file, which may be a secret that was named by mistake.
  }
  throw new ConfigError(`${path} is not a client.json from \`hibernal up\``);
}

function apiUrl(address: string): URL {
  if (/[/@?#]/.test(address) || !URL.canParse(`https://${address}`)) {
    throw new ConfigError(`"${address}" is not an API address; write it as HOST:PORT`);
  }
  return new URL(`https://${address}`);
}

function identity(path: string): Config["tls"] {
  const pem = readPem(path, "CERTIFICATE", "PRIVATE KEY");
  return { cert: pem, key: pem };
}

function readPem(path: string, ...labels: string[]): string {
  const pem = read(path, "the PEM file");
  const missing = labels.find((label) => !pem.includes(`${label}-----`));
  if (missing) throw new ConfigError(`${path} holds no PEM ${missing.toLowerCase()}`);
  return pem;
}

function read(path: string, what: string, fix?: (error: NodeJS.ErrnoException) => string): string {
  try {
    // The decoder drops a byte-order mark.
    return new TextDecoder().decode(readFileSync(path));
  } catch (cause) {
    const error = cause as NodeJS.ErrnoException;
    throw new ConfigError(`cannot read ${what} ${path}: ${error.code}${fix?.(error) ?? ""}`, { cause });
  }
}
