//! The faults that destroy data. They stay within what the quorums promise to survive, until repair has caught up.

use std::collections::BTreeSet;

use geminga_bookie::disk::BLOCK;

use crate::chance::{one_in, spread};
use crate::drive::Drive;
use crate::faults::{duration, outage};
use crate::machine::Machine;
use crate::world::world;
use crate::{segment_file, trace};

/// A checkpoint has emptied the journal by then, so its damage either shows in the files or is harmless.
const JOURNAL_LIFE: u64 = 13_000;

#[derive(Default)]
pub struct Harm {
    pub has_happened: bool,
    /// From the copy of metadata until all is taken up again. A restore needs every bookie's word.
    pub is_restoring: bool,
    /// Metadata was rebuilt without a backup. It had no earlier time, and so may have believed a wrong clock.
    pub has_lost_the_time: bool,
    /// No bookie will start under one of these again.
    pub abandoned_names: BTreeSet<String>,
    /// The machines whose losses may not be mended yet.
    victims: BTreeSet<&'static str>,
    /// The segments that were open at the latest loss, and when that was.
    exposed: Vec<u64>,
    at: u64,
}

/// If so, the bookie counts as harmed from now on.
pub fn may_harm(bookie: &Machine) -> bool {
    let (mut harm, oracle) = (world().harm.lock(), world().oracle());
    // A copy that was moved to its new disk may stand beside one that was lost with the old. That would be two losses.
    if harm.is_restoring || oracle.has_two_copies_on(bookie.name) {
        return false;
    }
    let open = oracle.open_segments();
    let are_sealed = harm.exposed.iter().all(|segment| !open.contains(segment));
    if are_sealed && trace::now() > harm.at + JOURNAL_LIFE && oracle.under_replicated().is_none() {
        harm.victims.clear();
    }
    if !harm.victims.contains(bookie.name) && harm.victims.len() >= world().plan.losses_survived() {
        return false;
    }
    harm.victims.insert(bookie.name);
    (harm.has_happened, harm.exposed, harm.at) = (true, open, trace::now());
    true
}

/// Spoils a byte or a few, under a running bookie or one that is down.
pub async fn damage(bookie: &'static Machine) {
    let spoil = || {
        let drive = world().drive_of(bookie);
        for _ in 0..spread(1, 4) {
            // With both of its slots spoilt, a bookie rightly refuses to start.
            let may_go = |name: &String| name != "identity" || !drive.is_damaged(name, 0..u64::MAX);
            let Some(name) = fastrand::choice(drive.files()).filter(|name| may_go(name) && may_harm(bookie)) else {
                return;
            };
            if let Some(offset) = drive.damage(&name) {
                note!(info, "byte {offset} of {name} on {} is damaged", bookie.name);
                trace::count("damaged bytes");
            }
        }
    };
    if one_in(3) { spoil() } else { outage(bookie, true, spread(10, 4000), spoil).await }
}

/// While the bookie is down, files are removed or cut short, or its journal is emptied. Mostly they are open segments'.
pub async fn lose_files(bookie: &'static Machine) {
    let lose = || {
        let (drive, open) = (world().drive_of(bookie), world().oracle().open_segments());
        if !world().plan.loses_only_copies() && !may_harm(bookie) {
            return;
        }
        let mut files: Vec<_> =
            drive.files().into_iter().filter_map(|name| Some((segment_file::key_of(&name)?, name))).collect();
        let empties_journal = one_in(4) && !files.iter().any(|(_, name)| drive.has_lost_power_with(name));
        if empties_journal {
            note!(info, "the journal of {} is emptied", bookie.name);
            ["journal-0", "journal-1"].iter().for_each(|name| drive.cut(name, Some(0)));
        } else {
            files.retain(|(key, name)| (open.contains(&key.segment) || one_in(8)) && !drive.has_lost_power_with(name));
        }
        for (key, name) in files {
            world().oracle().harming_file(&drive, key);
            if !empties_journal {
                let size = fastrand::bool()
                    .then(|| fastrand::u64(BLOCK as u64..drive.content(&name).len().max(BLOCK + 1) as u64));
                note!(info, "{size:?} bytes are left of {name} on {}", bookie.name);
                trace::count("lost files");
                drive.cut(&name, size);
            }
        }
    };
    outage(bookie, false, duration(), lose).await;
}

/// The bookie comes back empty: under its name, or under another, which leaves an operator to retire the old one.
pub async fn wipe(bookie: &'static Machine) {
    let replace = || {
        if !may_harm(bookie) {
            return;
        }
        let (old, is_renamed) = (world().drive_of(bookie), one_in(3));
        let name = if is_renamed { format!("{}.{}", bookie.name, trace::now()) } else { old.name.clone() };
        note!(info, "{} gets an empty disk, and the name {name}", bookie.name);
        trace::count("wiped disks");
        if is_renamed {
            world().harm.lock().abandoned_names.insert(old.name.clone());
        }
        world().oracle().drive_destroyed(&old);
        world().drives.lock().insert(bookie.name, Drive::new(&name));
    };
    outage(bookie, true, duration(), replace).await;
}
