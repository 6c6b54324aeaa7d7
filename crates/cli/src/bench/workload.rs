//! What runs in the sandboxes, and what it must reply.

use std::path::{Path, PathBuf};

use anyhow::{Result, ensure};
use serde_json::{Value, json};

use super::processes::{command, output};

pub const PORT: u16 = 80;
pub const PROBE_PATH: &str = "/readyz";
const BALLAST_MIB: u64 = 1024;

#[derive(Clone, Copy, PartialEq, Eq, clap::ValueEnum)]
pub enum Workload {
    /// nginx, answering from memory
    Static,
    /// A FastAPI counter that has imported numpy and pandas
    Python,
    /// A Node.js counter
    Node,
    /// The Python counter with 1 GiB of random bytes in memory
    Ballast,
}

impl Workload {
    pub fn name(self) -> &'static str {
        match self {
            Self::Static => "static",
            Self::Python => "python",
            Self::Node => "node",
            Self::Ballast => "ballast",
        }
    }

    pub fn image(self) -> &'static str {
        if self == Self::Ballast { Self::Python } else { self }.name()
    }

    pub fn layout(self, images: &Path) -> Result<PathBuf> {
        let image = self.image();
        let layout = images.join(image);
        ensure!(
            layout.join("index.json").is_file(),
            "there is no image at {}; run `scripts/images {image}`, or give --images",
            layout.display()
        );
        Ok(layout)
    }

    pub fn env(self) -> Option<(&'static str, String)> {
        (self == Self::Ballast).then(|| ("BALLAST_MIB", BALLAST_MIB.to_string()))
    }

    /// More than one running copy takes.
    pub fn footprint_bytes(self) -> u64 {
        (128 + if self == Self::Ballast { BALLAST_MIB } else { 0 }) << 20
    }

    /// Checks the reply to an instance's `count`th `GET /`. Only actors have a name.
    pub fn check(self, reply: &str, count: u32, name: Option<&str>) -> Result<()> {
        if self == Self::Static {
            ensure!(reply == "ok\n", "the static server replied {reply:?}");
        } else {
            let expected = json!({"count": count, "actor": name});
            let is_right = serde_json::from_str::<Value>(reply).is_ok_and(|reply| reply == expected);
            ensure!(is_right, "the {} counter replied {reply:?} and not {expected}", self.name());
        }
        Ok(())
    }
}

/// Makes `bundle` hold the image's `rootfs` and `config.json`.
pub async fn umoci_unpack(layout: &Path, bundle: &Path) -> Result<()> {
    output(command("umoci").args(["unpack", "--image", &latest(layout)]).arg(bundle), None).await.map(drop)
}

/// How umoci names the image in a layout.
pub fn latest(layout: &Path) -> String {
    format!("{}:latest", layout.display())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_the_right_count_and_name_pass() {
        let reply = r#"{"actor": "a", "count": 2}"#;
        assert!(Workload::Python.check(reply, 2, Some("a")).is_ok());
        assert!(Workload::Python.check(reply, 1, Some("a")).is_err());
        assert!(Workload::Node.check(reply, 2, Some("b")).is_err());
        assert!(Workload::Node.check(reply, 2, None).is_err());
        assert!(Workload::Static.check(reply, 2, None).is_err());
    }
}
