//! Workloads and their statistics, on a local path or an `nfs://` URL.
//!
//! ```
//! use wirefs_bench::{Bench, Cancel, Pattern, Target, Workload};
//!
//! let folder = tempfile::tempdir()?;
//! let mut workload = Workload::new(Pattern::RandomRead, 4096, 1 << 20);
//! workload.depth = 8;
//!
//! let mut bench = Bench::new(Cancel::default());
//! let outcome = bench.run(&Target::from(folder.path()), &workload)?;
//! bench.close()?;
//! assert_eq!(outcome.operations(), 256);
//! # Ok::<(), Box<dyn std::error::Error>>(())
//! ```

#![forbid(unsafe_code)]
#![warn(missing_docs)]

pub mod fio;

mod bench;
mod cache;
mod cancel;
mod choices;
mod depth;
mod error;
mod files;
mod flow;
mod folder;
mod local;
mod metadata;
mod order;
mod outcome;
mod phase;
mod picker;
mod plan;
mod remote;
mod scratch;
mod steady;
mod stream;
mod sweep;
mod target;
mod tolerance;
mod units;
mod usage;
mod verify;
mod workload;

pub use bench::Bench;
pub use cache::Cache;
pub use cancel::Cancel;
pub use error::Error;
pub use metadata::MetadataRates;
pub use outcome::{Cpu, Outcome, Transfers};
pub use sweep::Sweep;
pub use target::Target;
pub use workload::{Pattern, Workload};
