// The API's messages in protobuf's JSON form, as far as the pages read them. A field that has its default
// value is absent, and a 64-bit number is a string.

interface Ref {
  atespace: string;
  name: string;
}

interface Metadata extends Ref {
  uid: string;
  createTime: string;
}

interface Actor {
  metadata: Metadata;
  actorTemplate?: Ref;
  labels?: Record<string, string>;
  parameters?: Record<string, string>;
  status: ActorStatus;
}

interface ActorStatus {
  state: string;
  tier?: string;
  lastAssignedGeneration?: number;
  lastWake?: Wake;
  snapshots?: Snapshot[];
  workerAssignment?: { worker?: Ref };
  crash?: { message: string; lastLogLines?: string[] };
  completion?: { exitCode?: number; time: string };
  holds?: { name: string; expireTime: string }[];
  recoveries?: number;
  uploadError?: string;
}

interface ActorChange {
  kind: string;
  revision?: string;
  actor?: Actor;
}

interface Wake {
  tier: string;
  time: string;
  duration?: string;
  reason?: string;
}

interface Snapshot {
  generation: number;
  createTime?: string;
  fidelity?: string;
  owner?: string;
  newBytes?: string;
  durableSnapshot?: { state?: string };
}

interface Resources {
  cpuMillicores?: string;
  memoryBytes?: string;
  actors?: number | string;
}

interface Template {
  metadata: Metadata;
  containers: { name: string; image: string; wakeupProbe?: Record<string, { port?: number }> }[];
  resources?: { limits?: Resources };
  snapshotConfig?: { goldenSnapshotConfig?: { mode?: string } };
  status?: {
    goldenSnapshotStatus?: {
      goldenTag?: Ref;
      errorMessage?: string;
      progress?: { phase?: string; doneBytes?: string; totalBytes?: string };
    };
  };
}

interface WorkerRecord {
  metadata: Metadata;
  status: { state: string; capacity?: Resources; allocated?: Resources };
}

interface Usage {
  actor: Ref;
  cpuTime?: string;
  memoryBytes?: string;
  cacheBytes?: string;
  diskBytes?: string;
  limits?: Resources;
}

interface LogLine {
  time: string;
  container?: string;
  text?: string;
}

interface Caller {
  user?: string;
  globalRole?: string;
  atespace?: string;
  atespaceRoles?: Record<string, string>;
}

// The console's own.

/** What a page is given. */
interface View {
  /** Aborted when the user leaves the page. */
  signal: AbortSignal;
  caller: Caller;
  /** Those that the caller may see. */
  atespaces: string[];
  /** The chosen one, or empty for all. */
  atespace: string;
  query: URLSearchParams;
}

type Child = Node | string | false | null | undefined;

/** Text, styles, and its colour and background: an index into xterm's palette, or #rrggbb. */
type Run = [string, string[], number | string | null, number | string | null];

interface ScreenFrame {
  height: number;
  rows: [number, Run[]][];
  scrolled: Run[][];
  cursor: [number, number] | null;
  applicationKeys: boolean;
  bracketedPaste: boolean;
}
