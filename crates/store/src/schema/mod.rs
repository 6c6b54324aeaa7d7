//! The tables. Each script brings a database to the format version that is its position, counted from 1.

use crate::Error;

pub const SQLITE: [&str; 4] = [
    include_str!("1.sql"),
    include_str!("2.sql"),
    include_str!("3-sqlite.sql"),
    concat!(include_str!("4.sql"), include_str!("4-sqlite.sql")),
];
pub const POSTGRES: [&str; 4] = [
    include_str!("1.sql"),
    include_str!("2.sql"),
    include_str!("3-postgres.sql"),
    concat!(include_str!("4.sql"), include_str!("4-postgres.sql")),
];

pub const PREPARE: &str = "CREATE TABLE IF NOT EXISTS format (version BIGINT PRIMARY KEY)";
pub const VERSION: &str = "SELECT COALESCE(MAX(version), 0) FROM format";

/// What a database of the version `found` lacks, as one script.
pub fn upgrade(scripts: &[&str], found: i64) -> Result<String, Error> {
    let pending = scripts.get(found as usize..).ok_or(Error::TooNew(found))?;
    let recorded = |(script, version)| format!("{script}INSERT INTO format VALUES ({version});\n");
    Ok(pending.iter().zip(found + 1..).map(recorded).collect())
}
