//! What a member serves, and whether another serves the same.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Offer {
    /// The cluster's own folder.
    pub folder: OfferedExport,
    /// All but the exports that decides a caller's rights.
    pub rights: String,
    /// By the id in their handles, which comes from the path or from `fsid=`.
    pub exports: BTreeMap<u64, OfferedExport>,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct OfferedExport {
    pub path: String,
    /// Each client with its options. Releases compare these, so an option's spelling is kept.
    pub rules: Vec<String>,
    pub file_system: String,
    /// Equal for two members only if each sees the other's changes there at once.
    pub coherence: String,
}

impl Offer {
    /// Why a member with this offer cannot work beside the `leader`.
    pub fn difference_from(&self, leader: &Self) -> Option<String> {
        let absent = |from: &Self, of: &Self| {
            let export = of.exports.iter().find(|(id, _)| !from.exports.contains_key(id))?;
            Some(export.1.path.clone())
        };
        let remedy = "give every member the same exports, at the same paths or with the same fsid=";
        if let Some(path) = absent(leader, self) {
            return Some(format!(
                "its exports differ: the leader does not export {path}; {remedy}"
            ));
        } else if let Some(path) = absent(self, leader) {
            return Some(format!("its exports differ: the leader also exports {path}; {remedy}"));
        } else if self.rights != leader.rights {
            let (own, leaders) = (&self.rights, &leader.rights);
            return Some(format!("it runs {own}, and the leader {leaders}"));
        }
        let pairs = || self.exports.values().zip(leader.exports.values());
        let other_rules = pairs().find_map(|(own, leaders)| {
            let rule =
                |of: &OfferedExport, at| of.rules.get(at).cloned().unwrap_or("nobody else".into());
            let count = own.rules.len().max(leaders.rules.len());
            let at = (0..count).find(|&at| own.rules.get(at) != leaders.rules.get(at))?;
            let (path, own, leaders) = (&own.path, rule(own, at), rule(leaders, at));
            Some(format!(
                "its exports differ: {path} admits {own} here, and {leaders} at the leader"
            ))
        });
        other_rules.or_else(|| {
            let mut folders = pairs().chain([(&self.folder, &leader.folder)]);
            let (own, _) = folders.find(|(own, leaders)| own.coherence != leaders.coherence)?;
            Some(format!(
                "{} ({}) is not coherent with the leader's: members need the same folder, on \
                 CephFS, Lustre or GPFS through the kernel's client, or else on one mount of one \
                 host. GlusterFS, NFS and other FUSE mounts keep stale caches",
                own.path, own.file_system
            ))
        })
    }
}
