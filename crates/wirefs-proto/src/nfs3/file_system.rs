//! FSSTAT, FSINFO and PATHCONF.

use super::{Outcome, PostOp, Time};

pub type FsstatResult = Outcome<FsstatOk, PostOp>;
pub type FsinfoResult = Outcome<FsinfoOk, PostOp>;
pub type PathconfResult = Outcome<PathconfOk, PostOp>;

pub const FSF_LINK: u32 = 0x01;
pub const FSF_SYMLINK: u32 = 0x02;
pub const FSF_HOMOGENEOUS: u32 = 0x08;
pub const FSF_CAN_SET_TIME: u32 = 0x10;

crate::xdr_struct! {
    pub struct FsstatOk {
        pub attributes: PostOp,
        pub total_bytes: u64,
        pub free_bytes: u64,
        pub available_bytes: u64,
        pub total_files: u64,
        pub free_files: u64,
        pub available_files: u64,
        pub invariant_seconds: u32,
    }

    pub struct FsinfoOk {
        pub attributes: PostOp,
        pub read_max: u32,
        pub read_preferred: u32,
        pub read_multiple: u32,
        pub write_max: u32,
        pub write_preferred: u32,
        pub write_multiple: u32,
        pub readdir_preferred: u32,
        pub max_file_size: u64,
        pub time_delta: Time,
        /// `FSF_*` bits.
        pub properties: u32,
    }

    pub struct PathconfOk {
        pub attributes: PostOp,
        pub link_max: u32,
        pub name_max: u32,
        pub no_truncation: bool,
        pub chown_restricted: bool,
        pub case_insensitive: bool,
        pub case_preserving: bool,
    }
}
