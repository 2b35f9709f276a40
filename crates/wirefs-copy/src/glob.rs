//! Wildcards in URLs, which no shell can expand.

use std::ffi::OsStr;
use std::io::ErrorKind;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use globset::{GlobBuilder, GlobMatcher};
use wirefs_client::{Client, FileKind};

use crate::entry::{MAX_DEPTH, too_deep};
use crate::failure::{At, Failure, Result, missing_or_hidden};
use crate::job::Job;
use crate::location::Location;

enum Step {
    Name(PathBuf),
    /// A name that starts with a dot is matched only by a pattern that does.
    Pattern {
        matcher: GlobMatcher,
        sees_hidden: bool,
    },
    /// `**`
    AnyFolders,
}

fn step(part: &OsStr) -> std::result::Result<Step, String> {
    let (mut literal, mut bytes) = (Vec::new(), part.as_bytes().iter());
    while let Some(&byte) = bytes.next() {
        match byte {
            b'\\' => literal.extend(bytes.next()),
            b'*' | b'[' | b'{' if part == "**" => return Ok(Step::AnyFolders),
            b'*' | b'[' | b'{' => {
                let text = part.to_str().ok_or("a name with a wildcard must be UTF-8")?;
                let glob = GlobBuilder::new(text).empty_alternates(true).build();
                let matcher = glob.map_err(|error| error.kind().to_string())?.compile_matcher();
                return Ok(Step::Pattern { matcher, sees_hidden: text.starts_with('.') });
            }
            _ => literal.push(byte),
        }
    }
    Ok(Step::Name(OsStr::from_bytes(&literal).into()))
}

/// What `location` stands for: itself, unless it has wildcards and no file has that very name.
/// Matches come in the order of their paths, and there is at least one.
pub async fn expand(location: &Location, job: &Job) -> Result<Vec<Location>> {
    let Location::Remote { url, pattern: Some(pattern), .. } = location else {
        return Ok(vec![location.clone()]);
    };
    let shown = location.shown();
    let steps: std::result::Result<Vec<_>, _> = pattern.iter().map(step).collect();
    let is_name = |step: &&Step| matches!(step, Step::Name(_));
    let fixed = steps.iter().flatten().take_while(is_name).count();
    let (Ok(steps), true) = (&steps, fixed < pattern.iter().count()) else {
        return match (steps, job.servers.locate(url).await) {
            (Err(cause), Ok((folder, name))) if folder.symlink_node(&name).await.is_err() => {
                Err(Failure::new(
                    &shown,
                    ErrorKind::NotFound,
                    &format!("no such name; as a pattern, {cause}"),
                ))
            }
            _ => Ok(vec![location.clone()]),
        };
    };
    let top: PathBuf = url.path.iter().take(fixed).collect();
    let search = async {
        let folder = job.servers.open_dir(url, &top).await.map_err(missing_or_hidden).at(&shown)?;
        let rest: PathBuf = url.path.iter().skip(fixed).collect();
        if folder.symlink_node(rest).await.is_ok() {
            return Ok(vec![location.clone()]);
        }
        let mut search = Search { location, found: Vec::new() };
        search.walk(&folder, &top, &steps[fixed..]).await?;
        search.found.sort();
        search.found.dedup();
        if search.found.is_empty() {
            return Err(Failure::new(&shown, ErrorKind::NotFound, "no name matches"));
        }
        Ok(search.found.into_iter().map(|path| location.with_path(path)).collect())
    };
    job.unless_stopped(search).await?
}

struct Search<'a> {
    location: &'a Location,
    found: Vec<PathBuf>,
}

impl Search<'_> {
    /// Any folder that cannot be read fails the search, which would otherwise be silently short.
    async fn walk(&mut self, folder: &Client, path: &Path, steps: &[Step]) -> Result<()> {
        let shown = self.location.with_path(path.into()).shown();
        if path.iter().count() > MAX_DEPTH {
            return Err(too_deep(&shown));
        }
        let [step, rest @ ..] = steps else { return Ok(()) };
        if let Step::Name(name) = step {
            return self.visit(folder, path, name, rest, false).await;
        }
        let (mut listing, mut names) = (folder.read_dir("").await.at(&shown)?, Vec::new());
        while let Some(entry) = listing.next_entry().await.at(&shown)? {
            let is_hidden = entry.name.as_bytes().starts_with(b".");
            let is_match = match step {
                Step::Pattern { matcher, sees_hidden } => {
                    (*sees_hidden || !is_hidden) && matcher.is_match(&entry.name)
                }
                _ => !is_hidden,
            };
            names.extend(is_match.then_some((entry.name, entry.metadata.kind)));
        }
        let is_deep = matches!(step, Step::AnyFolders);
        if is_deep {
            Box::pin(self.walk(folder, path, rest)).await?;
        }
        for (name, kind) in names {
            if !is_deep || rest.is_empty() {
                self.visit(folder, path, name.as_ref(), rest, true).await?;
            }
            if is_deep && kind == FileKind::Dir {
                self.visit(folder, path, name.as_ref(), steps, true).await?;
            }
        }
        Ok(())
    }

    async fn visit(
        &mut self,
        folder: &Client,
        above: &Path,
        name: &Path,
        rest: &[Step],
        is_listed: bool,
    ) -> Result<()> {
        let path = above.join(name);
        let entered = match rest {
            [] if self.location.ends_in_slash() => folder.open_dir(name).await.map(|_| None),
            [] if is_listed => Ok(None),
            [] => folder.symlink_node(name).await.map(|_| None),
            _ => folder.open_dir(name).await.map(Some),
        };
        match entered {
            Ok(Some(folder)) => Box::pin(self.walk(&folder, &path, rest)).await?,
            Ok(None) => self.found.push(path),
            Err(error)
                if matches!(error.kind(), ErrorKind::NotFound | ErrorKind::NotADirectory) => {}
            Err(error) => return Err(error).at(&self.location.with_path(path).shown()),
        }
        Ok(())
    }
}
