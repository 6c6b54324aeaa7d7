//! The token. Only its digest is kept, so comparing leaks nothing of it.

use std::fs;
use std::path::PathBuf;

use anyhow::{Context, Result, ensure};
use http::HeaderMap;
use http::header::AUTHORIZATION;
use sha2::{Digest, Sha256};
use tonic::Status;

/// A router keeps `Authorization` for itself.
const THROUGH_ROUTER: &str = "x-sandboxd-token";

#[derive(clap::Args)]
#[group(id = "token", multiple = false)]
pub struct Options {
    /// Requires the token that has this SHA-256 digest
    #[arg(long, value_name = "HEX")]
    auth_token_sha256: Option<String>,
    /// Requires the token in this file, which is read once
    #[arg(long, value_name = "FILE")]
    auth_token_file: Option<PathBuf>,
    /// Requires no token: whoever reaches a port can run commands
    #[arg(long)]
    allow_unauthenticated: bool,
}

#[derive(Clone, Copy)]
pub struct Token(Option<[u8; 32]>);

impl Token {
    pub fn new(options: &Options) -> Result<Self> {
        if let Some(text) = &options.auth_token_sha256 {
            let digest = hex::FromHex::from_hex(text).ok();
            let token = Self(Some(digest.context("--auth-token-sha256 takes 64 hexadecimal digits")?));
            ensure!(!token.is(b""), "--auth-token-sha256 is the digest of an empty token");
            return Ok(token);
        }
        if options.allow_unauthenticated {
            return Ok(Self(None));
        }
        let path = options.auth_token_file.as_ref().context(
            "no token is set: give --auth-token-sha256 or --auth-token-file, or --allow-unauthenticated \
             to let whoever reaches the ports run commands",
        )?;
        let contents = fs::read(path).with_context(|| format!("cannot read the token in {path:?}"))?;
        let token = contents.trim_ascii();
        let is_fit = !token.is_empty() && token.iter().all(u8::is_ascii_graphic);
        ensure!(is_fit, "{path:?} must hold one token of printable ASCII, with no space");
        Ok(Self(Some(Sha256::digest(token).into())))
    }

    pub fn is_required(&self) -> bool {
        self.0.is_some()
    }

    pub fn is(&self, text: &[u8]) -> bool {
        self.0.is_some_and(|digest| digest == Sha256::digest(text.trim_ascii())[..])
    }

    pub fn check(&self, headers: &HeaderMap) -> Result<(), Status> {
        let value = |name: &str| headers.get(name)?.to_str().ok();
        let bearer = value(AUTHORIZATION.as_str()).and_then(|it| it.split_once(' '));
        let bearer = bearer.filter(|(scheme, _)| scheme.eq_ignore_ascii_case("bearer")).map(|it| it.1);
        let mut offered = bearer.into_iter().chain(value(THROUGH_ROUTER));
        if self.is_required() && !offered.any(|token| self.is(token.as_bytes())) {
            let advice = format!("send this sandbox's token as a bearer, or in {THROUGH_ROUTER}");
            return Err(Status::unauthenticated(advice));
        }
        Ok(())
    }
}
