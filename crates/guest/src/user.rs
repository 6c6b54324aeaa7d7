//! Resolving an image's `USER`. A static binary cannot use the C library's look-ups.

#[derive(Debug, PartialEq, Eq)]
pub struct User {
    pub uid: u32,
    pub gid: u32,
    pub groups: Vec<u32>,
    pub home: String,
}

impl User {
    /// Docker's rules: a number needs no entry, and naming a group drops the user's other groups.
    pub fn resolve(spec: &str, passwd: &str, group: &str) -> Result<Self, String> {
        let (user, wanted_group) = spec.split_once(':').unwrap_or((spec, ""));
        let user = if user.is_empty() { "0" } else { user };
        let account = rows(passwd).find(|row| row.len() >= 6 && (row[0] == user || row[2] == user));
        let uid = id(user)
            .or_else(|| id(account.as_ref()?[2]))
            .ok_or_else(|| format!("the image's user {user:?} is not in its /etc/passwd"))?;
        let groups = || rows(group).filter(|row| row.len() >= 4);

        let gid = match wanted_group {
            "" => account.as_ref().and_then(|row| id(row[3])).unwrap_or(0),
            name => id(name)
                .or_else(|| id(groups().find(|row| row[0] == name)?[2]))
                .ok_or_else(|| format!("the image's group {name:?} is not in its /etc/group"))?,
        };
        let mut member_of = vec![gid];
        if let (Some(account), "") = (&account, wanted_group) {
            let joined = groups().filter(|row| row[3].split(',').any(|member| member == account[0]));
            member_of.extend(joined.filter_map(|row| id(row[2])).filter(|other| *other != gid));
        }
        Ok(Self { uid, gid, groups: member_of, home: account.map_or("/", |row| row[5]).to_owned() })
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
            assert_eq!(User::resolve(spec, PASSWD, GROUP), Ok(User { uid, gid, groups, home: home.into() }));
        }
    }

    #[test]
    fn unknown_names_are_refused() {
        for spec in ["nobody", "agent:wheel", "4294967295"] {
            assert!(User::resolve(spec, PASSWD, GROUP).unwrap_err().contains("is not in"), "{spec}");
        }
    }
}
