//! Builds the welcome that tells each rank of a new group what it needs to know.
//!
//! Except in a fleet, only the deputies are sent every rank's address, so the total traffic grows with the
//! number of ranks and not with its square.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use crate::actors::coordinator::output::{ConnectionId, Output};
use crate::actors::coordinator::terms::Terms;
use crate::protocol::control::{
    Application, Contacts, Cores, Hosts, Lineage, Origins, ToRank, Welcome, deputies,
};

pub(super) fn welcomes(
    job: u64,
    lineage: Lineage,
    ranks: &[(ConnectionId, Application)],
    everyone: &Contacts,
    terms: &Terms,
) -> Vec<Output> {
    let (size, applications) = (ranks.len(), ranks.iter().map(|(_, application)| application));
    let host = applications.clone().position(|it| it.contact.identity() == terms.process);
    let (host, deputies) = (host.filter(|_| terms.is_hosted), BTreeSet::from_iter(deputies(size)));
    let known = deputies.iter().copied().chain(host).map(|rank| (rank, everyone[&rank].clone()));
    let without_memory = everyone.iter().filter(|(_, contact)| contact.nearby_address.is_none());
    let common = Welcome {
        size,
        job,
        lineage,
        contacts: Arc::new(known.collect()),
        hosts: Hosts::new(everyone.values().map(|contact| contact.host_id)),
        without_memory: without_memory.map(|(&rank, _)| rank).collect(),
        origins: Origins::new(applications.clone().flat_map(|it| &it.past).map(|past| past.origin)),
        host,
        is_traced: terms.is_traced,
        may_hand_over: terms.is_hosted,
        founding: terms.founding,
        coordinator: terms.id,
        ..Welcome::default()
    };
    let mut cores_by_machine = BTreeMap::<u64, Vec<&Cores>>::new();
    applications
        .for_each(|it| cores_by_machine.entry(it.cores.machine).or_default().push(&it.cores));
    // For each set of cores: whether it suffices, how many ranks have it, and how many of them we have seen.
    let mut sharers = BTreeMap::new();
    let mut outputs = Vec::with_capacity(size);
    for (rank, (connection, Application { contact, cores, .. })) in ranks.iter().enumerate() {
        let (has_own_core, count, seen) = sharers.entry(cores).or_insert_with(|| {
            let neighbours = || cores_by_machine[&cores.machine].iter().copied();
            (cores.suffice_beside(neighbours()), neighbours().filter(|&it| it == cores).count(), 0)
        });
        let has_own_core = *has_own_core;
        let home_core = cores.home(*seen, *count).filter(|_| !has_own_core);
        *seen += 1;
        let knows_all = deputies.contains(&rank) || contact.stay.is_some();
        let contacts = if knows_all { everyone } else { &common.contacts }.clone();
        let monitor = terms.monitor.clone().filter(|_| contact.host_id == terms.process.0);
        let contact = Arc::new(contact.clone());
        let welcome =
            Welcome { rank, contact, contacts, has_own_core, home_core, monitor, ..common.clone() };
        outputs.push(Output::Send(*connection, ToRank::Welcome(Box::new(welcome))));
    }
    outputs
}
