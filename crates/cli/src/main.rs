//! The `hibernal` binary: client verbs everywhere, and the server's commands on Linux.

#[cfg(target_os = "linux")]
mod bench;
mod client;
#[cfg(target_os = "linux")]
mod server;

use std::process::ExitCode;

use clap::{ArgAction, Args, CommandFactory, FromArgMatches, Parser, Subcommand};
use client::exit::ExitWith;
use client::output::{self, ClosedStdout};

#[derive(Parser)]
#[command(version, about, disable_version_flag = true)]
struct Cli {
    /// How to print results
    #[arg(short, long, global = true, value_enum, default_value_t, value_name = "FORMAT")]
    output: client::Output,

    /// Print the version
    #[arg(short, short_alias = 'V', long, action = ArgAction::Version)]
    version: (),

    #[command(flatten)]
    connection: client::Options,

    #[command(subcommand)]
    command: Command,
}

#[derive(Subcommand)]
#[command(defer = true)]
enum Command {
    #[cfg(target_os = "linux")]
    #[command(flatten)]
    Server(server::Command),

    #[command(flatten)]
    Client(client::Command),

    /// Measure Hibernal against baselines on this machine
    #[cfg(target_os = "linux")]
    Bench(bench::BenchArgs),

    #[cfg(target_os = "linux")]
    #[command(hide = true)]
    SimulatedControl(Box<server::ReplicaOptions>),

    /// Print a shell's completion script
    Completion { shell: clap_complete::Shell },
}

fn main() -> ExitCode {
    #[cfg(target_os = "linux")]
    if let Some(status) = hibernal_operator::snapshots::run_if_wrapper() {
        return status;
    }
    let is_plugin = client::config::is_plugin();
    let (binary, title) = if is_plugin { ("kubectl-ate", "kubectl ate") } else { ("hibernal", "hibernal") };
    let words: Vec<_> = std::env::args_os().collect();
    let is_named = |verb: &str| words.iter().any(|word| word == verb);
    let matches = grammar(is_named).name(title).bin_name(title).get_matches_from(&words);
    let cli = Cli::from_arg_matches(&matches).unwrap_or_else(|error| error.exit());
    match run(cli, binary) {
        Err(error) if !error.is::<ClosedStdout>() => {
            let message = output::explain(&error);
            if !message.is_empty() {
                output::note(format_args!("error: {message}"));
            }
            error.downcast_ref().map_or(ExitCode::FAILURE, |ExitWith(status)| ExitCode::from(*status))
        }
        _ => ExitCode::SUCCESS,
    }
}

/// Connection flags may stand before or anywhere after a client verb. They are not global to the
/// whole program because the server has its own `--preview`. Only the verbs that are `wanted` get them,
/// since copying them to all would slow every start.
fn grammar(wanted: impl Fn(&str) -> bool) -> clap::Command {
    let flags = client::Options::augment_args(clap::Command::new("flags"));
    Cli::command().mut_subcommands(|verb| {
        if wanted(verb.get_name()) && client::Command::has_subcommand(verb.get_name()) {
            // The verb's own are added later, and keep their places in its help.
            verb.args(flags.get_arguments().map(|flag| flag.clone().global(true))).next_display_order(0)
        } else {
            verb
        }
    })
}

fn run(cli: Cli, binary: &str) -> anyhow::Result<()> {
    match cli.command {
        #[cfg(target_os = "linux")]
        Command::Server(command) => {
            anyhow::ensure!(
                cli.connection == client::Options::default(),
                "connection flags are for client verbs; put this command's own flags after its name"
            );
            server::run(command, cli.output)
        }
        #[cfg(target_os = "linux")]
        Command::Bench(args) => bench::run(args, cli.output),
        #[cfg(target_os = "linux")]
        Command::SimulatedControl(options) => bench::run_replica(*options),
        Command::Client(command) => client::run(command, &cli.connection, cli.output),
        Command::Completion { shell } => {
            let mut script = Vec::new();
            clap_complete::generate(shell, &mut grammar(|_| true), binary, &mut script);
            // The generator's bash script spells a hyphenated program name in two ways that must match.
            output::emit(String::from_utf8(script)?.replace("kubectl__subcmd__ate", "kubectl__ate"))
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn parse(line: &str) -> Result<Cli, clap::Error> {
        Cli::from_arg_matches(
            &grammar(|_| true).try_get_matches_from(["hibernal"].into_iter().chain(line.split(' ')))?,
        )
    }

    #[test]
    fn the_grammar_is_consistent() {
        grammar(|_| true).debug_assert();
    }

    #[test]
    fn connection_flags_go_anywhere() {
        let first = parse("--endpoint a:1 --preview -o json get actors -A").unwrap();
        assert_ne!(first.connection, client::Options::default());
        for line in
            ["get --endpoint a:1 actors -A --preview -ojson", "--preview get actor -A --endpoint=a:1 -o json"]
        {
            let other = parse(line).unwrap();
            assert_eq!((&other.connection, other.output), (&first.connection, client::Output::Json));
        }
    }

    #[test]
    fn upstream_command_lines_parse() {
        for line in [
            "create atespace demo",
            "get atespaces",
            "create actor-templates -f - --wait",
            "get actor-template t -a demo",
            "create actor a -a demo --template other/t",
            "update actor a -a demo --worker-selector=",
            "suspend actors a -a demo --mode sync",
            "logs actor a -a demo -f -c main --source lifecycle",
            "logs a -a demo",
            "proxy actor a 8080 9000:90 -a demo",
            "top workers -n ns -a demo -l a=b,c=d",
            "create egress-policy a -a demo -f -",
            "delete egress-policies a -a demo --uid u --version 3",
            "update access-policy --global -f p.yaml",
            "admin add-jwt-key --alg RS256 --name pool --secret-namespace ate-system",
            "admin remove-jwt-key --key-id -dashed",
            "run app:v1 --port 8080 -e A=b=c --memory 2Gi --cpu 500m -- python -m app",
        ] {
            parse(line).map(drop).unwrap_or_else(|error| panic!("{line}: {error}"));
        }
    }

    #[test]
    fn incomplete_command_lines_are_refused() {
        for line in [
            "get actors",
            "get actor a -A",
            "get actors -A -a demo",
            "resume actor a",
            "update actor a -a demo",
            "delete actor Bad -a demo",
            "proxy actor a 80:0 -a demo",
            "run app --memory 512",
            "mcp --allow-host example.com",
            "mcp --http 127.0.0.1:0 --tls-cert cert.pem",
            "mcp --http 127.0.0.1:0 --allow-origin example.com",
            "mcp --http 127.0.0.1:0 --allow-origin https://*.example.com",
            "get access-policy",
            "get access-policy -a demo --global",
            "update quota -a demo",
            "exec a -a demo",
            "exec a -a demo --tag 12 -- true",
            "kill a 12 -a demo -s NOPE",
            "launch -a demo",
            "launch -a demo --template t --image app",
            "launch -a demo --template t -- true",
            "launch -a demo --tag g --memory 2Gi",
            "create actor a -a demo --template t --time-zone UTC",
            "create actor a -a demo --template t --alarm-command true",
            "get actor a -a demo -l a=b",
            "delete actors -a demo",
            "delete actors -a demo --selector=",
            "delete actor a -a demo -l a=b",
            "update actors -a demo -l a=b --label c=d",
            "update actors -a demo -l a=b --template t --dry-run",
        ] {
            assert!(parse(line).is_err(), "{line}");
        }
    }
}
