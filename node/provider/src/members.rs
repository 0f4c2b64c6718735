//! Passes changes of members and links on to peers, the service layer and the registry.

use hourglass_circuit_manager::Manager;
use hourglass_model::ProviderName;
use hourglass_model::entry::GapReason;
use hourglass_model::time::Time;
use hourglass_registry::{Core, Registry};
use hourglass_services::layer::ServiceLayer;
use hourglass_storage::Storage;

use crate::driver::{Output, Outputs};
use crate::membership::{Member, Membership, Revocation, Subject};
use crate::peers::{Peer, Peers};
use crate::settings::Role;
use crate::tokens::TokenTable;
use crate::wire::{Control, Greeting};

/// Saves this provider's identity at the start, and tells the service layer what the membership implies.
pub(crate) fn resume(membership: &mut Membership, layer: &mut ServiceLayer, manager: &Manager) {
    // After a failed journal write the identity is still in memory, but the gaps that were written with it are lost.
    if membership.identity().is_readmission_unsaved(layer.peek_storage()) {
        report_readmission(layer, manager);
    }
    membership.save_identity(layer.storage());
    if membership.identity().replaces_member() {
        layer.note_replacing_member();
    }
    membership.publish_location(layer.storage());
    for member in membership.directory().members() {
        if member.is_revoked() && member.grant.name != *membership.name() {
            layer.note_revoked(&member.grant.name, member.owed.as_ref());
        }
    }
}

/// Tells this provider's circuits what they may have missed while it was revoked.
pub(crate) fn report_readmission(layer: &mut ServiceLayer, manager: &Manager) {
    // The hosts of these circuits dropped the stages and their cursors.
    for circuit in manager.circuits_with_stages() {
        layer.report_setback(circuit);
    }
    // No provider keeps an ended producer listed for a revoked member, so these circuits may have missed whole
    // producers.
    for circuit in manager.circuits().filter(|circuit| manager.takes_newcomers(*circuit)) {
        layer.report_circuit_gap(circuit, None, GapReason::Revoked);
    }
}

/// Gives the current list of cores to everything that needs it.
pub(crate) fn update_cores(
    membership: &Membership,
    peers: &mut Peers,
    layer: &mut ServiceLayer,
    registry: &mut Registry,
    outputs: &mut Outputs,
    now: Time,
) {
    layer.set_other_cores(membership.other_cores().map(|core| core.grant.name.clone()).collect());
    let cores = membership.addresses_of_other_cores();
    match membership.identity().pending_invite() {
        // Only the core that issued an invite can redeem it.
        Some(invite) => peers.set_cores(now, &[(invite.issuer, invite.addresses)]),
        None => peers.set_cores(now, &cores),
    }
    if let Some(core) = registry.core_mut() {
        core.set_core_count(cores.len() + 1 + usize::from(!membership.has_joined()));
        outputs.push(Output::Cores(cores));
    }
}

/// Sends a peer that has just linked to this core the members that it needs to know, and tells the registry.
pub(crate) fn on_link_up_at_core(
    peer: &Peer,
    greeting: &Greeting,
    membership: &Membership,
    peers: &mut Peers,
    registry: &mut Core,
) {
    let records = match peer.role {
        Role::Core => records_for(peer, membership.directory().members()),
        Role::Edge => records_for(peer, membership.directory().concerning_edges()),
    };
    if let Some(records) = records {
        peers.send(&peer.name, records);
    }
    match peer.role {
        Role::Core => {
            registry.on_core_up(&peer.name, peer.key.0);
            tell_edges_of_reach(peers, registry);
        }
        Role::Edge => {
            registry.on_edge_up(&peer.name, greeting.instance, greeting.max_disconnect);
            if peer.keeps_revocations && !registry.reaches_every_core() {
                peers.send(&peer.name, Control::ReachesEveryCore(false));
            }
        }
    }
}

/// A message with the records that concern `peer`, if any do.
pub(crate) fn records_for<'a>(peer: &Peer, members: impl Iterator<Item = &'a Member>) -> Option<Control> {
    let members = Vec::from_iter(members.filter(|member| peer.role == Role::Core || member.concerns_edges()).cloned());
    (!members.is_empty()).then_some(Control::Members(members))
}

/// Tells the service layer and the registry whether another member is revoked.
pub(crate) fn apply_revocation(member: &Member, was_revoked: bool, layer: &mut ServiceLayer, registry: &mut Registry) {
    let name = &member.grant.name;
    match (was_revoked, member.is_revoked()) {
        (false, true) => layer.note_revoked(name, member.owed.as_ref()),
        (true, false) => layer.note_readmitted(name),
        _ => {}
    }
    if let Some(core) = registry.core_mut().filter(|_| member.is_revoked()) {
        core.forget(name);
    }
}

/// Signs the revocation of `secret` and of any newly revoked members, and sends every peer a copy.
pub(crate) fn publish_revocations(
    secret: Option<Subject>,
    membership: &mut Membership,
    peers: &mut Peers,
    storage: &mut Storage,
) {
    peers.send_revocations(&membership.sign_revocations(secret, storage), |_| true);
}

pub(crate) fn cancel_unused_invite(
    name: &ProviderName,
    membership: &mut Membership,
    peers: &mut Peers,
    storage: &mut Storage,
) {
    if let Some(invite) = membership.unused_invite(name, storage) {
        publish_revocations(Some(invite), membership, peers, storage);
    }
}

/// Applies revocations that this provider signed and then lost in a restore, and that `sender` has returned.
pub(crate) fn restore_revocations(
    recovered: &[Revocation],
    sender: &Peer,
    membership: &Membership,
    tokens: &mut TokenTable,
    peers: &mut Peers,
    storage: &mut Storage,
) {
    let tokens = tokens.revoke_matching(|digest| membership.has_revoked_secret(digest), storage);
    let members = Vec::from_iter(recovered.iter().filter_map(|revocation| match &revocation.subject {
        Subject::Member { grant, .. } => Some(grant.name.as_str()),
        Subject::Secret(_) => None,
    }));
    tracing::warn!(peer = %sender.name, ?tokens, ?members, "got back revocations that were lost in a restore");
    peers.send_revocations(recovered, |peer| peer.name != sender.name);
}

/// Tells the service layer and the registry that the link to `peer` is gone. An edge then looks for a new home.
pub(crate) fn on_link_down(
    peer: &Peer,
    membership: &Membership,
    peers: &mut Peers,
    layer: &mut ServiceLayer,
    registry: &mut Registry,
    now: Time,
) {
    layer.on_link_down(&peer.name);
    match (registry.core_mut(), peer.role) {
        (Some(core), Role::Core) => {
            core.on_core_down(&peer.name);
            tell_edges_of_reach(peers, core);
        }
        (Some(core), Role::Edge) => core.on_edge_down(&peer.name),
        (None, _) => {
            registry.set_home(None);
            peers.seek_home(now, membership.parent_key().or(Some(peer.key)));
        }
    }
}

/// Tells this core's edges whether it is linked to every other core. A core that is not may miss that a revoked member
/// was readmitted, and then so would its edges.
pub(crate) fn tell_edges_of_reach(peers: &mut Peers, registry: &Core) {
    let reaches_every_core = registry.reaches_every_core();
    peers.broadcast(|peer| {
        (peer.role == Role::Edge && peer.keeps_revocations).then_some(Control::ReachesEveryCore(reaches_every_core))
    });
}

/// Works out the seen-by-all watermark for `asker`, which is this provider or one of its edges. Only a core knows which
/// members are online, so an edge asks its home.
pub(crate) fn request_watermark(
    asker: &ProviderName,
    membership: &Membership,
    peers: &mut Peers,
    layer: &mut ServiceLayer,
    registry: &Registry,
) {
    // This provider counts as having seen everything, but with a failing disk a crash would make it forget.
    let may_forget = layer.peek_storage().is_failing();
    // A core that was rolled back may have lost its record of a member.
    let may_lack_members = membership.is_core() && layer.was_rolled_back_recently();
    if !membership.has_joined() || may_forget || may_lack_members {
        return;
    }
    let Some(core) = registry.core() else {
        if let Some(home) = membership.home_name() {
            peers.send(home, Control::AskWatermark);
        }
        return;
    };
    let members = membership.directory().members().filter(|member| !member.is_revoked());
    match core.watermark_age(asker, members.map(|member| &member.grant.name)) {
        Some(age) if asker == membership.name() => layer.note_seen_by_all(age),
        Some(age) => peers.send(asker, Control::Watermark(age)),
        None => {}
    }
}

/// Holds back the seen-by-all watermark for a member whose disk is failing. With `tells_cores`, the linked cores are
/// told to do the same.
pub(crate) fn on_failing_disk(member: &ProviderName, tells_cores: bool, peers: &mut Peers, registry: &mut Registry) {
    if let Some(core) = registry.core_mut() {
        core.hold_watermark(member);
    }
    if tells_cores {
        peers.broadcast(|peer| {
            (peer.role == Role::Core && peer.keeps_revocations).then(|| Control::FailingDisk(member.clone()))
        });
    }
}
