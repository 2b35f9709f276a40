//! The limits that an administrator has set, and their file in the state folder.

use std::collections::{BTreeMap, BTreeSet};
use std::net::IpAddr;
use std::num::NonZeroU64;
use std::path::Path;
use std::{fmt, fs, io};

use ipnet::IpNet;
use serde::{Deserialize, Serialize};

use crate::config::escaped;

const VERSION: u32 = 1;
const MAX_LIMITS: usize = 65_536;

/// Whom a limit binds.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Limited {
    /// Each address of this network by itself, unless a narrower one has a limit.
    Client(IpNet),
    /// The calls that carry this uid, from all clients together.
    User(u32),
}

impl fmt::Display for Limited {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Client(one) if one.prefix_len() == one.max_prefix_len() => {
                write!(f, "client {}", one.addr())
            }
            Self::Client(network) => write!(f, "each of {network}"),
            Self::User(uid) => write!(f, "user {uid}"),
        }
    }
}

/// What a client or a user may do in a second.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Limit {
    pub whom: Limited,
    /// File data that is read, written or copied.
    pub bytes_per_second: Option<NonZeroU64>,
    pub calls_per_second: Option<NonZeroU64>,
}

#[derive(Serialize, Deserialize)]
struct Stored {
    version: u32,
    limits: Vec<Limit>,
}

#[derive(Default)]
pub(super) struct Limits {
    by_whom: BTreeMap<Limited, Limit>,
    prefix_lengths: BTreeSet<u8>,
}

impl Limits {
    /// A later limit replaces an earlier one.
    fn new(limits: impl IntoIterator<Item = Limit>) -> Self {
        let mut new = Self::default();
        for mut limit in limits {
            if let Limited::Client(network) = &mut limit.whom {
                *network = network.trunc();
                new.prefix_lengths.insert(network.prefix_len());
            }
            new.by_whom.insert(limit.whom, limit);
        }
        new.by_whom.retain(|_, it| it.bytes_per_second.or(it.calls_per_second).is_some());
        new
    }

    pub fn load(file: &Path) -> io::Result<Self> {
        let read = || match serde_json::from_slice(&fs::read(file)?)? {
            Stored { version: VERSION, limits } => Ok(Self::new(limits)),
            Stored { version, .. } => {
                Err(io::Error::other(format!("it has version {version}, from a later wirefs")))
            }
        };
        read().or_else(|error| match error.kind() {
            io::ErrorKind::NotFound => Ok(Self::default()),
            _ => Err(io::Error::other(format!(
                "cannot read the rate limits in {}: {error}; remove it to start without them",
                escaped(file)
            ))),
        })
    }

    pub fn save(&self, file: &Path) -> io::Result<()> {
        crate::durable::replace(
            file,
            &serde_json::to_vec_pretty(&Stored { version: VERSION, limits: self.all() })?,
        )
    }

    pub fn with(&self, limit: Limit) -> io::Result<Self> {
        let new = Self::new(self.all().into_iter().chain([limit]));
        if new.by_whom.len() > MAX_LIMITS {
            return Err(io::Error::other(format!("there are {MAX_LIMITS} limits already")));
        }
        Ok(new)
    }

    pub fn all(&self) -> Vec<Limit> {
        self.by_whom.values().copied().collect()
    }

    pub fn of_client(&self, address: IpAddr) -> Option<Limit> {
        let networks =
            self.prefix_lengths.iter().rev().filter_map(|&it| IpNet::new(address, it).ok());
        networks.filter_map(|it| self.by_whom.get(&Limited::Client(it.trunc()))).next().copied()
    }

    pub fn of_user(&self, uid: u32) -> Option<Limit> {
        self.by_whom.get(&Limited::User(uid)).copied()
    }
}
