//! How `allhands status` finds a user's jobs on this host.
//!
//! Each rank holds a file in memory that says how to reach its coordinator. The file has no name on disk
//! and vanishes with its process. Linux lets only that process's user open it, through `/proc`.

use std::fs::{self, File};
use std::io::Write;
use std::path::{PathBuf, absolute};

use serde::{Deserialize, Serialize};

use crate::config::Config;

/// The name of the file. Its number is the version of the format.
const NAME: &str = "allhands-job-1";

#[derive(PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
struct Entry {
    coordinator: String,
    token: Option<String>,
    tls: Option<[PathBuf; 3]>,
    tls_check_hosts: bool,
}

/// Lists the job until the returned file is dropped. A job also runs without a listing, so errors are
/// ignored.
pub(crate) fn list(coordinator: &str, config: &Config) -> Option<File> {
    let entry = Entry {
        coordinator: coordinator.to_owned(),
        token: config.token.as_ref().map(|token| token.0.to_string()),
        tls: config.tls_files().map(|files| files.map(|it| absolute(it).unwrap_or_default())),
        tls_check_hosts: config.tls_check_hosts,
    };
    let mut file = create()?;
    // The file names its process, because a forked child has the file too and may outlive the job.
    file.write_all(&serde_json::to_vec(&(own_id()?, entry)).ok()?).ok()?;
    Some(file)
}

#[cfg(target_os = "linux")]
fn create() -> Option<File> {
    rustix::fs::memfd_create(NAME, rustix::fs::MemfdFlags::CLOEXEC).ok().map(File::from)
}

#[cfg(not(target_os = "linux"))]
fn create() -> Option<File> {
    None
}

/// This process's id, as `/proc` gives it.
fn own_id() -> Option<PathBuf> {
    fs::read_link("/proc/self").ok()
}

/// Finds the jobs of this user's processes on this host, and returns the settings that reach each
/// coordinator.
#[cfg(feature = "cli")]
pub(crate) fn listed_jobs() -> Vec<Config> {
    use std::{collections::BTreeSet, os::unix::fs::MetadataExt, path::Path};

    let children = |folder: &Path| fs::read_dir(folder).into_iter().flatten().flatten();
    let (user, target) = (rustix::process::geteuid().as_raw(), format!("/memfd:{NAME} (deleted)"));
    let network = |process: &Path| fs::read_link(process.join("ns/net")).ok();
    let own_network = network("/proc/self".as_ref());
    let mut entries = BTreeSet::new();
    for process in children("/proc".as_ref()) {
        // The addresses of a process in another network namespace would mean something else here.
        if !process.metadata().is_ok_and(|it| it.uid() == user)
            || network(&process.path()) != own_network
        {
            continue;
        }
        let files = children(&process.path().join("fd")).map(|file| file.path());
        let listings =
            files.filter(|file| fs::read_link(file).is_ok_and(|it| it == Path::new(&target)));
        let read = |file| serde_json::from_slice::<(PathBuf, Entry)>(&fs::read(file).ok()?).ok();
        entries.extend(
            listings.filter_map(read).filter(|it| it.0 == process.file_name()).map(|it| it.1),
        );
    }
    let settings = |Entry { coordinator, token, tls, tls_check_hosts }| {
        let [tls_ca, tls_cert, tls_key] = tls.map_or([None, None, None], |files| files.map(Some));
        let config = Config { tls_ca, tls_cert, tls_key, tls_check_hosts, ..Config::default() };
        token.into_iter().fold(config.coordinator(coordinator), Config::token)
    };
    entries.into_iter().map(settings).collect()
}
