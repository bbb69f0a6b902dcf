//! `geminga tokens`, which needs no cluster, and `geminga whoami`.

use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail};
use clap::Subcommand;
use geminga_broker::KeySource;
use geminga_broker::tokens::{self, Signer};
use geminga_wire::clock::{Clock, Millis, SystemClock};
use geminga_wire::cluster::key_files::create_private;
use geminga_wire::units::{DAY, SECOND};

use super::annotations::listed;
use super::options::AdminOptions;
use crate::cli::output::{say, table};
use crate::cli::values::{role, span};

#[derive(Subcommand)]
pub enum TokensCommand {
    /// Make a key that both signs and checks tokens
    CreateSecretKey {
        /// A new file for it, which only you can read
        #[arg(short, long, value_name = "FILE")]
        output: PathBuf,
    },
    /// Make a private key that signs tokens, and a public key that checks them
    CreateKeyPair {
        /// A new file for the private key, which only you can read
        #[arg(long, value_name = "FILE")]
        output_private_key: PathBuf,
        /// A new file for the public key
        #[arg(long, value_name = "FILE")]
        output_public_key: PathBuf,
    },
    /// Print a token for a role
    Create {
        /// The role
        #[arg(short, long, value_name = "ROLE", value_parser = role)]
        subject: String,
        /// The secret key: a file, file://PATH or data:;base64,KEY
        #[arg(long, value_name = "FILE", required_unless_present = "private_key")]
        secret_key: Option<KeySource>,
        /// Instead, a private key in PKCS #8, as DER or PEM
        #[arg(long, value_name = "FILE", conflicts_with = "secret_key")]
        private_key: Option<KeySource>,
        /// How long it is good for [default: as long as the key]
        #[arg(short, long, value_name = "TIME", value_parser = span(SECOND..=36_500 * DAY))]
        expiry_time: Option<Millis>,
    },
}

/// A key that is replaced takes every token with it.
fn check_new(path: &Path) -> Result<()> {
    if path.exists() {
        bail!("{} exists, and is left as it is; name a new file", path.display());
    }
    Ok(())
}

fn write_key(path: &Path, key: &[u8]) -> Result<()> {
    create_private(path, key).with_context(|| format!("cannot write {}", path.display()))
}

impl TokensCommand {
    pub fn run(self) -> Result<()> {
        match self {
            Self::CreateSecretKey { output } => {
                check_new(&output)?;
                write_key(&output, &tokens::new_secret()?)?;
                say!("Made a secret key. Start servers with: --token-secret-key {} --superuser ROLE", output.display())
            }
            Self::CreateKeyPair { output_private_key: private, output_public_key: public } => {
                check_new(&private).and(check_new(&public))?;
                [&private, &public]
                    .into_iter()
                    .zip(tokens::new_key_pair()?)
                    .try_for_each(|(path, key)| write_key(path, &key))?;
                say!("Made a key pair. Start servers with: --token-public-key {} --superuser ROLE", public.display())
            }
            Self::Create { subject, secret_key, private_key, expiry_time } => {
                let signer = match secret_key {
                    Some(key) => Signer::with_secret(&key)?,
                    None => Signer::with_private_key(&private_key.context("give --secret-key or --private-key")?)?,
                };
                say!("{}", signer.sign(&subject, expiry_time.map(|span| SystemClock.now() + span))?)
            }
        }
    }
}

pub async fn whoami(options: &AdminOptions) -> Result<()> {
    options.show(&options.admin()?.whoami().await?, |caller| {
        let Some(role) = &caller.role else { return say!("Authentication is off, so anyone may do everything.") };
        if !caller.groups.is_empty() {
            say!("Role {role} also has the rights of: {}", caller.groups.join(", "))?;
        }
        if caller.superuser {
            return say!("Role {role} is a superuser.");
        }
        if caller.read_only {
            say!("Role {role} may see all state, and no message.")?;
        }
        if caller.legal_holds {
            say!("Role {role} may place and release legal holds.")?;
        }
        match (caller.admin_of.is_empty(), caller.grants.is_empty()) {
            (true, true) if caller.read_only || caller.legal_holds => {}
            (true, true) => say!("Role {role} is granted nothing.")?,
            (true, false) => say!("Role {role} is granted:")?,
            (false, _) => say!("Role {role} is an admin of: {}", caller.admin_of.join(", "))?,
        }
        table(["ON", "ACTIONS"], caller.grants.iter().map(|(name, granted)| [name.clone(), listed(granted)]))
    })
}
