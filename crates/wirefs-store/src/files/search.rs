//! Looking through a whole volume for a file that a local program has moved or removed.

use std::collections::VecDeque;

use rustix::fs::{AtFlags, Dir, FileType, Mode, OFlags};
use rustix::io::Errno;

use super::catalog::Resolver;
use super::handle::Handle;
use super::name::is_dots;
use super::route::{self, Located, Route};
use super::traits::Medium;
use super::volume::Volume;
use crate::attributes::Time;
use crate::clock::file_time;
use crate::error::{Error, Result};
use crate::status::{stat, stat_at};

/// How many folders wait their turn before the search goes depth first.
const BREADTH_FOLDERS: usize = 100_000;
/// How many bytes of routes may wait. Past that the client is told to try later.
const MAX_QUEUED_BYTES: usize = 256 << 20;
/// How often a volume is searched whose folders keep changing.
const MAX_PASSES: usize = 3;

pub(super) enum Outcome {
    Found(Located),
    /// No folder changed before it was read, so the file cannot have slipped past.
    Gone,
    /// Missed by every pass, or perhaps in a folder that the server may not read.
    NotSeen,
}

/// Looks in the folder where the file last was, and then from the root.
pub(super) fn search(
    resolver: &Resolver<'_>,
    volume: &Volume,
    last_folder: &[u8],
    wanted: &Handle,
) -> Result<Outcome> {
    let new_pass = || Pass {
        resolver,
        volume,
        wanted,
        began: file_time(),
        queue: VecDeque::new(),
        queued_bytes: 0,
        was_disturbed: false,
        was_kept_out: false,
    };
    if let Some(found) = new_pass().read(last_folder)? {
        return Ok(Outcome::Found(found));
    }
    volume.census.begin();
    let passes = || {
        for _ in 0..MAX_PASSES {
            let mut pass = new_pass();
            match pass.run()? {
                Some(found) => return Ok(Outcome::Found(found)),
                None if pass.was_disturbed => {}
                None if pass.was_kept_out => break,
                None => return Ok(Outcome::Gone),
            }
        }
        Ok(Outcome::NotSeen)
    };
    let outcome = passes();
    volume.census.end(matches!(outcome, Ok(Outcome::Gone | Outcome::NotSeen)));
    outcome
}

struct Pass<'a> {
    resolver: &'a Resolver<'a>,
    volume: &'a Volume,
    wanted: &'a Handle,
    began: Time,
    queue: VecDeque<Route>,
    queued_bytes: usize,
    /// A name that moves to a folder already read leaves a new ctime on the one that it left.
    was_disturbed: bool,
    was_kept_out: bool,
}

impl Pass<'_> {
    fn run(&mut self) -> Result<Option<Located>> {
        let mut next = Some(Route::new());
        while let Some(route) = next {
            self.queued_bytes -= route.len();
            if let Some(found) = self.read(&route)? {
                return Ok(Some(found));
            }
            let is_wide = self.queue.len() > BREADTH_FOLDERS;
            next = if is_wide { self.queue.pop_back() } else { self.queue.pop_front() };
        }
        Ok(None)
    }

    fn read(&mut self, route: &[u8]) -> Result<Option<Located>> {
        let Some(mut folder) = self.open(route)? else { return Ok(None) };
        while let Some(entry) = folder.read() {
            let entry = entry?;
            let name = entry.file_name();
            if is_dots(name.to_bytes()) {
                continue;
            }
            let (mut fileid, mut kind) = (entry.ino(), entry.file_type());
            // The numbers in a listing of FUSE or overlayfs need not be the files' own.
            if self.volume.traits.medium == Medium::Remote || kind == FileType::Unknown {
                match stat_at(folder.fd()?, name, AtFlags::empty()) {
                    Ok(status) => {
                        fileid = status.stx_ino;
                        kind = FileType::from_raw_mode(status.stx_mode.into());
                    }
                    Err(errno) => {
                        self.pass_over(errno.into())?;
                        continue;
                    }
                }
            }
            self.volume.census.note(fileid);
            let child = || [route, name.to_bytes()].join(&b'/');
            if fileid == self.wanted.fileid() {
                match route::confirm(self.resolver, self.volume, child(), self.wanted)? {
                    Some(found) => return Ok(Some(found)),
                    None => self.was_disturbed = true,
                }
            }
            if kind == FileType::Directory {
                self.enqueue(child())?;
            }
        }
        match stat(folder.fd()?) {
            Ok(status) => self.was_disturbed |= status.may_have_changed_since(self.began),
            Err(errno) => self.pass_over(errno.into())?,
        }
        Ok(None)
    }

    fn enqueue(&mut self, route: Route) -> Result<()> {
        self.queued_bytes += route.len();
        self.queue.push_back(route);
        if self.queued_bytes > MAX_QUEUED_BYTES { Err(Error::Unavailable) } else { Ok(()) }
    }

    fn open(&mut self, route: &[u8]) -> Result<Option<Dir>> {
        let opened = route::follow(self.volume, route, |_| Ok(())).and_then(|(folder, _)| {
            let flags = OFlags::RDONLY | OFlags::DIRECTORY | OFlags::CLOEXEC;
            Ok(Dir::new(rustix::fs::openat(folder, c".", flags, Mode::empty())?)?)
        });
        opened.map(Some).or_else(|error| self.pass_over(error).map(|()| None))
    }

    /// Any other failure must not pass for "the file is gone".
    fn pass_over(&mut self, error: Error) -> Result<()> {
        match error {
            Error::Os(Errno::NOENT | Errno::NOTDIR) => self.was_disturbed = true,
            // Another file system is mounted there.
            Error::Stale | Error::Os(Errno::ACCESS) => self.was_kept_out = true,
            _ => return Err(error),
        }
        Ok(())
    }
}
