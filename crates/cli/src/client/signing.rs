//! Verbs on the keys that sign actors' JWTs and certificates.

use anyhow::{Result, bail};
use clap::{Args, Subcommand, ValueEnum};
use hibernal_api::hibernal::{KeyPool, ListSigningKeysResponse, SigningKey};

use super::output::note;
use super::{Connection, Output, tables};

#[derive(Clone, Copy, ValueEnum)]
pub enum Pool {
    /// Signs actors' JWTs
    #[value(alias = "jwt-key")]
    Jwt,
    /// Signs actors' SPIFFE certificates
    ActorCa,
    /// Signs the certificates that the egress gateway shows to actors
    EgressCa,
}

impl From<Pool> for KeyPool {
    fn from(pool: Pool) -> Self {
        match pool {
            Pool::Jwt => Self::Jwt,
            Pool::ActorCa => Self::ActorCa,
            Pool::EgressCa => Self::EgressCa,
        }
    }
}

#[derive(Args)]
pub struct DeleteArgs {
    /// As `get signing-keys` lists it
    #[arg(allow_hyphen_values = true)]
    id: String,
    /// The pool that it is in
    #[arg(long, value_enum)]
    pool: Pool,
}

#[derive(Args)]
pub struct AdminArgs {
    #[command(subcommand)]
    verb: Admin,
    // With these Agent Substrate's scripts name the Secret that holds a pool. There is only one here.
    #[arg(long = "name", global = true, hide = true)]
    _name: Option<String>,
    #[arg(long = "secret-namespace", global = true, hide = true)]
    _secret_namespace: Option<String>,
}

#[derive(Subcommand)]
enum Admin {
    /// Publish a new key, which signs nothing until it is activated
    AddJwtKey {
        #[arg(long, default_value = "ES256", value_parser = ["ES256", "RS256"])]
        alg: String,
        /// Its `kid` [default: a hash of the public key]
        #[arg(long, value_name = "ID", allow_hyphen_values = true)]
        key_id: Option<String>,
    },
    /// Sign with this key from now on
    ActivateJwtKey(KeyId),
    /// Stop publishing a key that is not active
    RemoveJwtKey(KeyId),
    /// List the keys
    ListJwtKeys,
    #[command(name = "make-jwt-pool", alias = "make-ca-pool", hide = true)]
    MakePool {
        #[arg(allow_hyphen_values = true)]
        _flags: Vec<String>,
    },
}

#[derive(Args)]
struct KeyId {
    /// As `list-jwt-keys` lists it
    #[arg(long, value_name = "ID", allow_hyphen_values = true)]
    key_id: String,
}

pub async fn admin(api: &Connection, args: AdminArgs, output: Output) -> Result<()> {
    match args.verb {
        Admin::AddJwtKey { alg, key_id } => {
            show(&api.add_signing_key(KeyPool::Jwt, alg, key_id.unwrap_or_default()).await?, output)
        }
        Admin::ActivateJwtKey(key) => {
            show(&api.activate_signing_key(KeyPool::Jwt, &key.key_id).await?, output)
        }
        Admin::RemoveJwtKey(key) => delete(api, DeleteArgs { id: key.key_id, pool: Pool::Jwt }, output).await,
        Admin::ListJwtKeys => list(api, Some(Pool::Jwt), output).await,
        Admin::MakePool { .. } => bail!("the server makes its own pools; see `hibernal get signing-keys`"),
    }
}

pub async fn list(api: &Connection, pool: Option<Pool>, output: Output) -> Result<()> {
    let keys = api.signing_keys(pool.map_or(KeyPool::Unspecified, Into::into)).await?;
    let reply = ListSigningKeysResponse { keys };
    output.print(&reply, || table(&reply.keys))
}

pub async fn trust_bundle(api: &Connection, pool: Pool, output: Output) -> Result<()> {
    if let Pool::Jwt = pool {
        bail!("JWT keys have no certificates; the API serves them at /openid/v1/jwks");
    }
    let reply = ListSigningKeysResponse { keys: api.signing_keys(pool.into()).await? };
    output
        .print(&reply, || reply.keys.iter().map(|key| key.certificate.trim_end().to_owned() + "\n").collect())
}

/// The new key has the algorithm of the one it replaces, as verifiers may accept no other.
pub async fn rotate(api: &Connection, pool: KeyPool, output: Output) -> Result<()> {
    let old = api.signing_keys(pool).await?.into_iter().find(|key| key.active).unwrap_or_default();
    let new = api.add_signing_key(pool, old.algorithm, String::new()).await?;
    show(&api.activate_signing_key(pool, &new.id).await?, output)?;
    note(format_args!(
        "What the old key signed is trusted until: hibernal delete signing-key {} --pool {}",
        old.id,
        pool_name(pool)
    ));
    Ok(())
}

pub async fn delete(api: &Connection, args: DeleteArgs, output: Output) -> Result<()> {
    let key = api.remove_signing_key(args.pool.into(), &args.id).await?;
    output.print(&key, || format!("signing-key {:?} deleted\n", key.id))
}

fn show(key: &SigningKey, output: Output) -> Result<()> {
    output.print(key, || table(std::slice::from_ref(key)))
}

fn table(keys: &[SigningKey]) -> String {
    let row = |key: &SigningKey| {
        let active = if key.active { "yes" } else { "no" }.into();
        vec![
            pool_name(key.pool()),
            key.id.clone(),
            key.algorithm.clone(),
            active,
            tables::since(key.create_time),
        ]
    };
    tables::render(&["POOL", "ID", "ALGORITHM", "ACTIVE", "AGE"], keys.iter().map(row))
}

/// As --pool takes it.
fn pool_name(pool: KeyPool) -> String {
    pool.as_str_name().trim_start_matches("KEY_POOL_").to_lowercase().replace('_', "-")
}
