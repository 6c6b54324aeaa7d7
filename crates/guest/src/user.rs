//! Resolving an image's `USER`. A static binary cannot use the C library's look-ups.

use crate::text;

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct User {
    /// Empty if it has no entry.
    pub name: String,
    pub uid: u32,
    pub gid: u32,
    pub groups: Vec<u32>,
    pub home: String,
}

pub struct Accounts {
    passwd: String,
    group: String,
}

impl Accounts {
    pub fn read() -> Self {
        let table = |path| text::read(path).unwrap_or_default();
        Self { passwd: table("/etc/passwd"), group: table("/etc/group") }
    }

    /// The names of a user and a group, each empty if there is none.
    pub fn names(&self, uid: u32, gid: u32) -> (String, String) {
        let name = |table, wanted| {
            let row = rows(table).find(|row| row.get(2).and_then(|it| id(it)) == Some(wanted));
            row.map(|row| row[0].to_owned()).unwrap_or_default()
        };
        (name(&self.passwd, uid), name(&self.group, gid))
    }

    /// Docker's rules: a number needs no entry, and naming a group drops the user's other groups.
    pub fn resolve(&self, spec: &str) -> Result<User, String> {
        let Self { passwd, group } = self;
        let (user, wanted_group) = spec.split_once(':').unwrap_or((spec, ""));
        let user = if user.is_empty() { "0" } else { user };
        let account = rows(passwd).find(|row| row.len() >= 6 && (row[0] == user || row[2] == user));
        let uid = id(user)
            .or_else(|| id(account.as_ref()?[2]))
            .ok_or_else(|| format!("the user {user:?} is not in the container's /etc/passwd"))?;
        let groups = || rows(group).filter(|row| row.len() >= 4);

        let gid = match wanted_group {
            "" => account.as_ref().and_then(|row| id(row[3])).unwrap_or(0),
            name => id(name)
                .or_else(|| id(groups().find(|row| row[0] == name)?[2]))
                .ok_or_else(|| format!("the group {name:?} is not in the container's /etc/group"))?,
        };
        let mut member_of = vec![gid];
        if let (Some(account), "") = (&account, wanted_group) {
            let joined = groups().filter(|row| row[3].split(',').any(|member| member == account[0]));
            member_of.extend(joined.filter_map(|row| id(row[2])).filter(|other| *other != gid));
        }
        let (name, home) = account.map_or(("", "/"), |row| (row[0], row[5]));
        Ok(User { name: name.into(), uid, gid, groups: member_of, home: home.into() })
    }
}

fn rows(table: &str) -> impl Iterator<Item = Vec<&str>> {
    table.lines().map(|line| line.split(':').collect())
}

/// `u32::MAX` is not an id: the kernel reads it as "leave unchanged".
fn id(text: &str) -> Option<u32> {
    text.parse().ok().filter(|id| *id != u32::MAX)
}

#[cfg(test)]
mod tests {
    use super::*;

    const PASSWD: &str = "root:x:0:0::/root:/bin/sh\nagent:x:1000:1001::/home/agent:/bin/sh\n";
    const GROUP: &str = "root:x:0:\nagent:x:1001:\nstaff:x:50:other,agent\n";

    fn accounts() -> Accounts {
        Accounts { passwd: PASSWD.into(), group: GROUP.into() }
    }

    #[test]
    fn users_resolve_as_under_docker() {
        for (spec, uid, gid, groups, home) in [
            ("", 0, 0, vec![0], "/root"),
            ("agent", 1000, 1001, vec![1001, 50], "/home/agent"),
            ("1000", 1000, 1001, vec![1001, 50], "/home/agent"),
            ("agent:staff", 1000, 50, vec![50], "/home/agent"),
            ("4242", 4242, 0, vec![0], "/"),
            ("4242:7", 4242, 7, vec![7], "/"),
        ] {
            let (name, home) = (accounts().names(uid, gid).0, home.into());
            assert_eq!(accounts().resolve(spec), Ok(User { name, uid, gid, groups, home }));
        }
    }

    #[test]
    fn unknown_names_are_refused() {
        for spec in ["nobody", "agent:wheel", "4294967295"] {
            assert!(accounts().resolve(spec).unwrap_err().contains("is not in"), "{spec}");
        }
    }
}
