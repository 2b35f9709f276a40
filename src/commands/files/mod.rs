//! Subcommands that work on a server's files.

mod cat;
mod cp;
mod du;
mod ls;
mod mkdir;
mod mv;
mod rm;
mod running;
mod sizes;
mod sync;

use std::ffi::OsString;
use std::process::ExitCode;

use clap::builder::{OsStringValueParser, TypedValueParser};
use wirefs_copy::Location;

const URL_HELP: &str = "A URL is nfs://HOST[:PORT]/PATH[?OPTION=VALUE&...]. The usual options are \
    version=3|4.1|4.2, proto=tcp|rdma, nconnect=N, rail=HOST and timeout=SECONDS. \
    In a quoted URL, cp, mv, ls, cat, du and rm expand *, **, [a-z] and {a,b}.";

/// A walk nests its futures as deep as the tree is. Only the pages that it uses cost memory.
const STACK_BYTES: usize = 64 << 20;

#[derive(clap::Subcommand)]
pub enum Command {
    /// Copy files to or from an NFS server, with no mount
    #[command(after_help = URL_HELP)]
    Cp(cp::Arguments),
    /// Make a folder the same as another, copying only what differs
    #[command(after_help = URL_HELP)]
    Sync(sync::Arguments),
    /// Move or rename files on, to or from an NFS server
    #[command(after_help = URL_HELP)]
    Mv(mv::Arguments),
    /// Add up the space that folders on an NFS server take
    #[command(after_help = URL_HELP)]
    Du(du::Arguments),
    /// List folders on an NFS server
    #[command(after_help = URL_HELP)]
    Ls(ls::Arguments),
    /// Write files from an NFS server to standard output
    #[command(after_help = URL_HELP)]
    Cat(cat::Arguments),
    /// Make folders on an NFS server
    #[command(after_help = URL_HELP)]
    Mkdir(mkdir::Arguments),
    /// Remove files or folders from an NFS server
    #[command(after_help = URL_HELP)]
    Rm(rm::Arguments),
}

impl Command {
    pub fn run(self) -> anyhow::Result<ExitCode> {
        // A copy's modes are its source's, so the umask is applied by hand where it counts.
        let umask = rustix::process::umask(rustix::fs::Mode::empty());
        wirefs_sys::signals::survive_file_size_limit();
        let thread = std::thread::Builder::new().stack_size(STACK_BYTES);
        let thread = thread.spawn(move || self.run_with(umask))?;
        thread.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic))
    }

    fn run_with(self, umask: rustix::fs::Mode) -> anyhow::Result<ExitCode> {
        let mut builder = tokio::runtime::Builder::new_multi_thread();
        let runtime = builder.thread_stack_size(STACK_BYTES).enable_all().build()?;
        let outcome = runtime.block_on(async {
            match self {
                Self::Cp(arguments) => cp::run(arguments, umask.bits()).await,
                Self::Ls(arguments) => ls::run(arguments).await,
                Self::Cat(arguments) => cat::run(arguments).await,
                Self::Mkdir(arguments) => mkdir::run(arguments, umask.bits()).await,
                Self::Rm(arguments) => rm::run(arguments).await,
                Self::Sync(arguments) => sync::run(arguments).await,
                Self::Mv(arguments) => mv::run(arguments).await,
                Self::Du(arguments) => du::run(arguments).await,
            }
        });
        // A thread may still be waiting on a pipe.
        runtime.shutdown_background();
        outcome
    }
}

fn location() -> impl TypedValueParser<Value = Location> {
    OsStringValueParser::new().try_map(|argument: OsString| Location::parse(&argument))
}

fn remote() -> impl TypedValueParser<Value = Location> {
    location().try_map(|location| match location {
        Location::Remote { .. } => Ok(location),
        _ => Err("give a URL such as nfs://HOST/PATH"),
    })
}

fn stored() -> impl TypedValueParser<Value = Location> {
    location().try_map(|location| match location {
        Location::Standard => Err("give a path or a URL; only cp takes a pipe"),
        _ => Ok(location),
    })
}
