//! Procedure numbers and statuses.

crate::xdr_enum! {
    /// RFC 1813 §3. Each variant gives its arguments, then its result.
    pub enum Procedure {
        /// Nothing, and nothing.
        Null = 0,
        /// `Handle`, `GetattrResult`.
        Getattr = 1,
        /// `SetattrArgs`, `SetattrResult`.
        Setattr = 2,
        /// `Place`, `LookupResult`.
        Lookup = 3,
        /// `AccessArgs`, `AccessResult`.
        Access = 4,
        /// `Handle`, `ReadlinkResult`.
        Readlink = 5,
        /// `ReadArgs`, `ReadResult` and the data.
        Read = 6,
        /// `WriteArgs` and the data, `WriteResult`.
        Write = 7,
        /// `CreateArgs`, `CreateResult`.
        Create = 8,
        /// `MkdirArgs`, `CreateResult`.
        Mkdir = 9,
        /// `SymlinkArgs`, `CreateResult`.
        Symlink = 10,
        /// `MknodArgs`, `CreateResult`.
        Mknod = 11,
        /// `Place`, `RemoveResult`.
        Remove = 12,
        /// `Place`, `RemoveResult`.
        Rmdir = 13,
        /// `RenameArgs`, `RenameResult`.
        Rename = 14,
        /// `LinkArgs`, `LinkResult`.
        Link = 15,
        /// `ReaddirArgs`, `ReaddirResult` and each `Listed<Entry>`.
        Readdir = 16,
        /// `ReaddirPlusArgs`, `ReaddirResult` and each `Listed<EntryPlus>`.
        ReaddirPlus = 17,
        /// `Handle`, `FsstatResult`.
        Fsstat = 18,
        /// `Handle`, `FsinfoResult`.
        Fsinfo = 19,
        /// `Handle`, `PathconfResult`.
        Pathconf = 20,
        /// `CommitArgs`, `CommitResult`.
        Commit = 21,
    }

    /// RFC 1813 §2.6.
    pub enum Status {
        Ok = 0,
        Perm = 1,
        NoEnt = 2,
        Io = 5,
        Nxio = 6,
        Access = 13,
        Exist = 17,
        Xdev = 18,
        NoDev = 19,
        NotDir = 20,
        IsDir = 21,
        Inval = 22,
        Fbig = 27,
        NoSpc = 28,
        Rofs = 30,
        Mlink = 31,
        NameTooLong = 63,
        NotEmpty = 66,
        Dquot = 69,
        Stale = 70,
        Remote = 71,
        BadHandle = 10001,
        NotSync = 10002,
        BadCookie = 10003,
        NotSupp = 10004,
        TooSmall = 10005,
        ServerFault = 10006,
        BadType = 10007,
        Jukebox = 10008,
    }
}
