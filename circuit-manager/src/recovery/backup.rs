//! The signed copy of a plan that hosts keep for a manager which may be restored from a backup.

use hourglass_model::{CircuitId, ProviderName, codec};
use hourglass_services::layer::PlanBackup;
use serde::{Deserialize, Serialize};

use crate::Network;
use crate::layout::{Branch, Layout, Readers, validate_readers};
use crate::migration::Migration;
use crate::plan::{Plan, PlanError};
use crate::terms::Terms;
use crate::versions::Versions;

/// The body of a [`PlanBackup`].
#[derive(Serialize, Deserialize)]
pub(crate) struct SavedPlan {
    #[serde(rename = "edition")]
    pub(crate) version: u64,
    pub(crate) plan: Plan,
    pub(crate) readers: Readers,
    /// The branches that lead out of stages. The registry gives the producers again.
    #[serde(rename = "branches")]
    pub(crate) outputs: Vec<Branch>,
}

/// Why a backup from a host cannot be used.
#[derive(Debug, PartialEq, thiserror::Error)]
pub(crate) enum BackupError {
    #[error("this provider did not sign it")]
    Signature,
    #[error("it cannot be decoded: {0}")]
    Encoding(#[from] codec::Corrupt),
    #[error("its plan is invalid: {0}")]
    Plan(#[from] PlanError),
    #[error("its stages are not those of this provider's plan")]
    Diverged,
}

/// Whether a host must keep a backup. A query may have a helper on each of thousands of edges, so a helper's host keeps
/// one only if the helper has moved.
pub(crate) fn is_kept_by(host: &ProviderName, layout: &Layout, migration: &Migration, versions: &Versions) -> bool {
    let mut hosted = layout.plan().stages.iter().filter(|stage| stage.host() == host);
    let has_stage = hosted.any(|stage| stage.has_moved() || !stage.is_helper());
    // The host that a stage is leaving would otherwise run its copy again for a manager that has forgotten the commit.
    let has_other_copy = migration.current().is_some_and(|moving| moving.other().provider == *host);
    versions.placed() > 0 && (has_stage || has_other_copy)
}

pub(crate) fn write(circuit: CircuitId, layout: &Layout, versions: &Versions, network: &dyn Network) -> PlanBackup {
    let saved = SavedPlan {
        version: versions.current(),
        plan: layout.plan().clone(),
        readers: layout.readers().clone(),
        outputs: layout.branches().iter().filter(|branch| !layout.is_from_producer(branch)).cloned().collect(),
    };
    sign(circuit, versions.placed(), &saved, network)
}

/// Returns the plan if this manager signed it, its indices are valid, and it can replace the layout's plan.
pub(crate) fn read(
    backup: &PlanBackup,
    terms: &Terms,
    layout: &Layout,
    network: &dyn Network,
) -> Result<SavedPlan, BackupError> {
    if network.sign(&signed_bytes(terms.id, backup.placed, &backup.body)) != backup.signature {
        return Err(BackupError::Signature);
    }
    let saved: SavedPlan = codec::decode(&backup.body)?;
    saved.plan.validate(&terms.needs)?;
    validate_readers(&saved.readers, &saved.plan)?;
    saved.outputs.iter().try_for_each(|branch| branch.validate(&saved.plan))?;
    if layout.is_continued_by(&saved.plan) { Ok(saved) } else { Err(BackupError::Diverged) }
}

fn sign(circuit: CircuitId, placed: u64, saved: &SavedPlan, network: &dyn Network) -> PlanBackup {
    let body = codec::encode(saved);
    let signature = network.sign(&signed_bytes(circuit, placed, &body));
    PlanBackup { placed, body: body.into(), signature }
}

fn signed_bytes(circuit: CircuitId, placed: u64, body: &[u8]) -> Vec<u8> {
    [format!("hourglass plan\0{circuit}\0{placed}\0").as_bytes(), body].concat()
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::testing::{FakeNetwork, PINNED_FILTER, planned};

    #[test]
    fn a_backup_is_read_only_if_it_is_signed_valid_and_of_the_same_stages() {
        let (terms, layout) = planned(PINNED_FILTER);
        let backup = write(terms.id, &layout, &Versions::default(), &FakeNetwork);
        let error_of = |backup: &PlanBackup| read(backup, &terms, &layout, &FakeNetwork).err();
        let signed_after = |change: fn(&mut SavedPlan)| {
            let mut saved = codec::decode(&backup.body).unwrap();
            change(&mut saved);
            sign(terms.id, 1, &saved, &FakeNetwork)
        };
        assert_eq!(error_of(&backup), None);
        assert_eq!(error_of(&PlanBackup { placed: 9, ..backup.clone() }), Some(BackupError::Signature));
        assert_eq!(error_of(&signed_after(|saved| saved.outputs[0].leg = 5)), Some(PlanError::NoLeg(5).into()));
        let renamed = signed_after(|saved| saved.plan.stages[0].original.service = "other".parse().unwrap());
        assert_eq!(error_of(&renamed), Some(BackupError::Diverged));
    }
}
