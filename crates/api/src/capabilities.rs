//! Linux capabilities, named without `CAP_`.

use crate::ate::SecurityContext;

/// In a `drop` list, stands for every capability.
pub(crate) const ALL: &str = "ALL";

/// Every capability, in the kernel's order.
#[rustfmt::skip]
pub(crate) const KNOWN: [&str; 41] = [
    "CHOWN", "DAC_OVERRIDE", "DAC_READ_SEARCH", "FOWNER", "FSETID", "KILL", "SETGID", "SETUID", "SETPCAP",
    "LINUX_IMMUTABLE", "NET_BIND_SERVICE", "NET_BROADCAST", "NET_ADMIN", "NET_RAW", "IPC_LOCK", "IPC_OWNER",
    "SYS_MODULE", "SYS_RAWIO", "SYS_CHROOT", "SYS_PTRACE", "SYS_PACCT", "SYS_ADMIN", "SYS_BOOT", "SYS_NICE",
    "SYS_RESOURCE", "SYS_TIME", "SYS_TTY_CONFIG", "MKNOD", "LEASE", "AUDIT_WRITE", "AUDIT_CONTROL",
    "SETFCAP", "MAC_OVERRIDE", "MAC_ADMIN", "SYSLOG", "WAKE_ALARM", "BLOCK_SUSPEND", "AUDIT_READ",
    "PERFMON", "BPF", "CHECKPOINT_RESTORE",
];

/// Docker's set without NET_RAW: enough for a package manager to work as root.
#[rustfmt::skip]
const DEFAULT: [&str; 13] = [
    "AUDIT_WRITE", "CHOWN", "DAC_OVERRIDE", "FOWNER", "FSETID", "KILL", "MKNOD", "NET_BIND_SERVICE",
    "SETFCAP", "SETGID", "SETPCAP", "SETUID", "SYS_CHROOT",
];

/// What a container gets: the default set, less its drops, plus its adds.
pub fn effective(context: Option<&SecurityContext>) -> Vec<&'static str> {
    let changes = context.and_then(|context| context.capabilities.as_ref());
    let added = |name| changes.is_some_and(|changes| changes.add.iter().any(|add| add == name));
    let dropped =
        |name| changes.is_some_and(|changes| changes.drop.iter().any(|drop| drop == name || drop == ALL));
    KNOWN.into_iter().filter(|&name| added(name) || (DEFAULT.contains(&name) && !dropped(name))).collect()
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::ate::Capabilities;

    fn changed(add: &[&str], drop: &[&str]) -> Vec<&'static str> {
        let owned = |names: &[&str]| names.iter().map(|&name| name.to_owned()).collect();
        let capabilities = Some(Capabilities { add: owned(add), drop: owned(drop) });
        effective(Some(&SecurityContext { capabilities }))
    }

    #[test]
    fn drops_come_before_adds() {
        assert_eq!(effective(None).len(), DEFAULT.len());
        assert!(!effective(None).contains(&"NET_RAW"));
        assert!(!changed(&[], &["CHOWN"]).contains(&"CHOWN"));
        assert_eq!(changed(&["NET_RAW", "KILL"], &["ALL", "KILL"]), ["KILL", "NET_RAW"]);
    }
}
