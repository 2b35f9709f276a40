//! Making one tree the same as another.
//!
//! A first pass copies what differs, and notes the folders that hold names to delete. A second
//! deletes them, if the first met no failure. Nothing is kept between runs but unfinished files.

mod filter;
mod partial;
mod prune;
mod run;
mod table;
mod update;
mod walk;

use std::io::ErrorKind;
use std::sync::Arc;

pub use filter::Filter;
use run::Run;
pub use run::{Action, Compare, Plan};
pub(crate) use table::Table;
use update::Item;

use crate::ends::{self, Role};
use crate::entry::Entry;
use crate::failure::{Failure, Result};
use crate::info::Info;
use crate::job::Job;
use crate::location::Location;

/// Makes `destination` the same as `source`. A file goes into a folder under its own name.
/// The arguments must have passed [`check_usage`](crate::check_usage). Failures go to `job`.
pub async fn sync(source: &Location, destination: &Location, plan: Plan, job: &Arc<Job>) {
    let sync = async {
        let refuse = |at: &Location, kind, cause| Err(Failure::new(&at.shown(), kind, cause));
        let (from, info) = ends::open_stored(source, Role::Source, job).await?;
        let (to, found) = ends::open_stored(destination, Role::Target, job).await?;
        let info = info.expect("a missing source fails to open");
        let to = match (info.is_dir(), found.map(|found| found.is_dir()), source.name()) {
            (true, Some(false), _) => {
                return refuse(destination, ErrorKind::NotADirectory, "not a folder");
            }
            (false, ..) if plan.filter.has_list() => {
                return refuse(source, ErrorKind::NotADirectory, "--files-from needs a folder");
            }
            (false, Some(true), Some(name)) => to.child(name),
            (false, ..) if destination.ends_in_slash() => {
                return refuse(destination, ErrorKind::NotFound, "no such folder");
            }
            _ => to,
        };
        run((from, info), to, plan, job).await
    };
    job.note(sync.await);
}

pub(crate) async fn run(
    (from, info): (Entry, Info),
    to: Entry,
    plan: Plan,
    job: &Arc<Job>,
) -> Result<()> {
    let found = to.info_if_any().await?;
    let item = Item { from, info, to, found, path: Default::default(), partials: Vec::new() };
    let to = item.to.clone();
    match info.is_dir() {
        true => sync_tree(item, plan, job).await?,
        false => sync_file(item, plan, job).await?,
    }
    if job.options.dry_run { Ok(()) } else { to.sync_folder().await }
}

async fn sync_file(mut item: Item, plan: Plan, job: &Arc<Job>) -> Result<()> {
    if plan.filter.excludes(&item.from.name, false) {
        return Ok(());
    }
    // A folder may be writable and not readable.
    if let Ok(mut table) = Table::read(&item.to).await {
        item.partials = table.take_partials(item.to.name.as_os_str());
    }
    item.path = item.to.name.clone();
    let run = Run::new(Plan { deletes: false, ..plan }, job, &item.from, &item.info, &item.to);
    update::update(&run, item, None).await
}

async fn sync_tree(item: Item, plan: Plan, job: &Arc<Job>) -> Result<()> {
    let from = item.from.enter().await?;
    let run = Arc::new(Run::new(plan, job, &from, &item.info, &item.to));
    let walked = walk::sync_folder(&run, Item { from, ..item }).await;
    run.await_folders().await;
    walked?;
    job.check()?;
    for path in run.plan.filter.unseen() {
        let cause = "--files-from names it, and the source has no such name";
        job.note(Err(Failure::new(&run.source.shown.join(path), ErrorKind::NotFound, cause)));
    }
    for path in run.take_folders_to_prune() {
        if job.has_failed() {
            let cause = "nothing more is deleted, since there were errors";
            return Err(Failure::new(&run.destination_shown(), ErrorKind::Other, cause));
        }
        job.note(prune::prune(&run, &path).await);
    }
    Ok(())
}
