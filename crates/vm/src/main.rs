//! One static program: a microVM's init, its steward on the host, and what confines its monitor.

mod cell;
mod files;
mod init;
mod jail;
mod link;
mod pipes;
mod steward;

use anyhow::{Result, anyhow, bail};

fn main() -> Result<()> {
    let arguments: Vec<String> = std::env::args().collect();
    match Vec::from_iter(arguments.iter().map(String::as_str))[..] {
        [_, "steward"] => steward::run(),
        [_, "confine", cell] => cell::run(serde_json::from_str(cell)?),
        [init::PROGRAM, init::CONTAIN, index, container] => {
            init::contain(index.parse()?, &serde_json::from_str(container)?)
        }
        // The kernel passes on the words of its command line that it does not know.
        [init::PROGRAM, ..] if std::process::id() == 1 => {
            // On one line, which the node quotes.
            init::run().map_err(|error| anyhow!("{error:#}"))
        }
        _ => bail!("only Hibernal's node runs this program"),
    }
}
