//! Tool calls to a running `hibernal mcp`, over its standard input and output.

use std::process::Stdio;

use anyhow::{Context, Result, ensure};
use serde_json::{Value, json};
use tokio::io::{AsyncBufReadExt, AsyncWriteExt, BufReader, Lines};
use tokio::process::{ChildStdin, ChildStdout};

use super::{Call, Stage, comparison};
use crate::bench::processes;
use crate::bench::server::ATESPACE;

pub async fn measure(stage: &Stage<'_>) -> Result<()> {
    let mut command = stage.server.client()?;
    command.args(["mcp", "-a", ATESPACE]).stdin(Stdio::piped()).stdout(Stdio::piped());
    let mut process = processes::spawn(&mut command, None)?;
    let (input, output) = process.stdin.take().zip(process.stdout.take()).context("it has no pipes")?;
    let mut client = Client { input, output: BufReader::new(output).lines(), id: 0 };
    let name = json!({"name": "bench", "version": "0"});
    client
        .ask("initialize", json!({"protocolVersion": "2025-11-25", "capabilities": {}, "clientInfo": name}))
        .await?;
    client.send(json!({"jsonrpc": "2.0", "method": "notifications/initialized"})).await?;
    // It connects at its first call.
    client.ask("tools/call", json!({"name": "list_templates"})).await?;

    for (tool, arguments, call) in [
        ("run_command", json!({"actor": "box", "command": "true"}), Call::Exec(&["/bin/sh", "-c", "true"])),
        ("read_file", json!({"actor": "box", "path": "/tmp/small"}), Call::Read("small")),
    ] {
        let mut comparison = comparison(format!("the MCP tool {tool}{}", stage.remark(call)), "call");
        for _ in 0..stage.samples() {
            let asking = client.ask("tools/call", json!({"name": tool, "arguments": arguments}));
            comparison.hibernal.push(stage.pause().await?.time(asking).await?);
            comparison.baseline.push(stage.pause().await?.time(stage.call(call)).await?);
        }
        stage.bench.report.add(comparison)?;
    }
    processes::terminate(&mut process).await
}

struct Client {
    input: ChildStdin,
    output: Lines<BufReader<ChildStdout>>,
    id: u32,
}

impl Client {
    async fn ask(&mut self, method: &str, params: Value) -> Result<()> {
        self.id += 1;
        self.send(json!({"jsonrpc": "2.0", "id": self.id, "method": method, "params": params})).await?;
        let reply: Value = self.output.next_line().await?.context("`hibernal mcp` has ended")?.parse()?;
        ensure!(
            reply["result"].is_object() && reply["result"]["isError"] != true,
            "{method} failed: {reply}"
        );
        Ok(())
    }

    async fn send(&mut self, message: Value) -> Result<()> {
        Ok(self.input.write_all(format!("{message}\n").as_bytes()).await?)
    }
}
