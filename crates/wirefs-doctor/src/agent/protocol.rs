//! The agent's RPC program. It is a promise: a request or key is added, and never changed.
//!
//! ```text
//! program WIREFS_AGENT { version 1 {
//!     void     NULL(void)        = 0;
//!     opaque<> READ(unsigned)    = 1;   /* that many bytes, at most 1 MiB */
//!     void     WRITE(opaque<>)   = 2;   /* thrown away */
//!     string<> CONTROL(string<>) = 3;   /* JSON: a Request, then {"Ok": ..} or {"Err": "why"} */
//!     Echo     ECHO(Echo)        = 4;   /* opaque<> bulk, then opaque<> text; both inverted */
//! }; } = 0x20776673;
//! ```

use serde::{Deserialize, Serialize};

use crate::report::{Host, Work};
use crate::scratch::Load;

/// In the range that RFC 5531 §8.3 leaves to local use.
pub const PROGRAM: u32 = 0x2077_6673;
pub const VERSION: u32 = 1;

pub const NULL: u32 = 0;
pub const READ: u32 = 1;
pub const WRITE: u32 = 2;
pub const CONTROL: u32 = 3;
pub const ECHO: u32 = 4;

pub const CONTROL_BYTES_LIMIT: usize = 512 << 10;

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(tag = "request", rename_all = "lowercase")]
pub enum Request {
    /// Gives a [`Description`].
    Describe,
    /// Loads the agent's own scratch file, and gives a `Sample`.
    Disk { load: Load, millis: u64 },
    /// The same with small operations, and gives how many a second.
    Everyday { work: Work, millis: u64 },
    /// Drops a doctor's files, by their paths within the scratch folder, from the page cache.
    /// Gives how many it found.
    Evict { paths: Vec<String> },
    /// Starts to watch the host's cores and nfsd threads.
    Watch,
    /// Ends the watch, and gives an `Activity`.
    Activity,
    /// Removes the agent's scratch file.
    Finish,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Description {
    pub host: Host,
    /// The port of bare TCP.
    pub wire_tcp_port: u16,
    /// The ports of bare RDMA and of RPC over RDMA, if the host has RDMA.
    pub wire_rdma_port: Option<u16>,
    pub rpc_rdma_port: Option<u16>,
    /// The file system of the scratch folder, if there is one.
    pub scratch_file_system: Option<String>,
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::report::{Direction, Shape};

    #[test]
    fn the_requests_of_version_1_are_understood() {
        let shape = Shape { block_bytes: 4096, streams: 1, depth: 8 };
        let disk = r#"{"request":"disk","millis":500,"load":{"direction":"read","direct":true,
            "random":false,"shape":{"block_bytes":4096,"streams":1,"depth":8}}}"#;
        for (text, request) in [
            (r#"{"request":"describe","later":1}"#, Request::Describe),
            (disk, Request::Disk { load: Load::direct(Direction::Read, shape), millis: 500 }),
            (r#"{"request":"evict","paths":["a"]}"#, Request::Evict { paths: vec!["a".into()] }),
            (r#"{"request":"watch"}"#, Request::Watch),
            (r#"{"request":"activity"}"#, Request::Activity),
            (r#"{"request":"finish"}"#, Request::Finish),
        ] {
            assert_eq!(serde_json::from_str::<Request>(text).unwrap(), request);
        }
    }
}
