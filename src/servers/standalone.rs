use std::path::PathBuf;
use std::sync::Arc;

use clap::Args;
use geminga_bookie::disk::OsDisk;
use geminga_bookie::{Bookie, BookieConfig, StartError};
use geminga_broker::{Broker, BrokerConfig};
use geminga_ledger::Context;
use geminga_metadata::{Engine, Metadata, join_cluster};
use geminga_wire::clock::SystemClock;

use super::access::Access;
use super::advertised::AdvertisedListeners;
use super::home::Home;
use super::process::{Running, announce_ready};
use super::serving::{Listeners, welcome};
use super::settings::{Process, Serving, Storage};

/// Has the admin address of the latest run, as JSON.
pub const RUNNING_FILE: &str = "standalone.json";

#[derive(Args)]
pub struct Standalone {
    /// Where it keeps everything
    #[arg(long, env = "GEMINGA_DATA_DIR", value_name = "DIR", default_value = "data")]
    data_dir: PathBuf,
    #[command(flatten)]
    process: Process,
    #[command(flatten)]
    serving: Serving,
    #[command(flatten)]
    named: AdvertisedListeners,
    #[command(flatten)]
    storage: Storage,
    #[command(flatten)]
    access: Access,
}

impl Standalone {
    pub async fn run(self) -> anyhow::Result<()> {
        let Self { data_dir, process, serving, named, storage, access } = self;
        process.check_durable(&data_dir, storage.fsync)?;
        let authenticator = access.authenticator(&process)?;
        let mut running = Running::begin("standalone", &process, serving.memory(&process)?)?;
        let mut listeners = Listeners::bind(&process, &serving, authenticator).await?;
        listeners.addresses.listeners = named.checked()?;
        let mut home = Home::open(&data_dir, ("bookie-0", "local-cluster"))?;
        let certificates = home.certificates(process.host())?;
        let tls_port = serving.tls_port.map_or_else(|| home.port("tls", process.bind, &[]), Ok)?;
        listeners.bind_encrypted(&process, &serving, &certificates, tls_port).await?;

        let engine = Arc::new(Engine::open(&home.directory.join("metadata")).await?);
        let metadata = Metadata::served_by(engine.clone());
        join_cluster(&metadata, &certificates.cluster_id).await?;
        let disk = Arc::new(OsDisk::open(&home.directory.join("bookie"), storage.disk_limit)?);
        let config = storage.bookie_config(&process, &certificates.cluster_id, "bookie".into(), "in process".into());
        let bookie = match Bookie::start(disk, metadata.clone(), BookieConfig { is_alone: true, ..config }).await {
            Err(StartError::DirectoryMissing(id)) => anyhow::bail!(
                "{0}/bookie is not the directory that holds this standalone's messages; mount it or put it back. If it \
                 is lost for good, run: geminga metadata retire-bookie {id} --accept-loss --data-dir {0}",
                home.directory.display()
            ),
            Err(StartError::DirectoryOutdated(id)) => anyhow::bail!(
                "{0}/bookie is an older copy of the directory that holds this standalone's messages; put the latest \
                 back. To go on without what it lacks, run: geminga metadata retire-bookie {id} --accept-loss --data-dir {0}",
                home.directory.display()
            ),
            Err(StartError::Unknown(_)) => anyhow::bail!(
                "{0}/metadata is not the directory that knows this standalone's messages; mount it or put it back. If \
                 it is lost for good, move it aside and run: geminga metadata restore BACKUP --data-dir {0}, or with no recent \
                 backup: geminga metadata rebuild --data-dir {0}",
                home.directory.display()
            ),
            started => Arc::new(started?),
        };
        let reached = bookie.clone();
        let context = Context::start(
            metadata,
            Arc::new(move |_, _| reached.clone()),
            Arc::new(SystemClock),
            serving.ledger_config(&process, &running.memory, &certificates.cluster_id)?,
        )
        .await?;
        let config = BrokerConfig {
            id: "standalone".into(),
            is_standalone: true,
            ..serving.broker_config(&listeners, &certificates, 1)?
        };
        let broker = Broker::start(context, config).await?;

        home.write(RUNNING_FILE, &listeners.addresses.http)?;
        super::private::close(&home.directory, &super::private::HOME).await;
        let welcome = welcome(&listeners.addresses, Some(&home.authority()), &serving);
        let monitor = running.monitor.with_bookie(&bookie).with_store(&engine, home.directory.join("metadata"));
        let _listening = listeners.serve(&broker, monitor)?;
        announce_ready(&format!("Geminga is ready, with its data in {}\n\n{welcome}", home.directory.display()));
        running.until_stopped_or_failed(&engine).await?;
        broker.stop().await;
        bookie.stop().await;
        engine.erase_remains().await;
        Ok(())
    }
}
