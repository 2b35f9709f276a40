//! The `--state` flag, which names a server to every subcommand.

use std::path::PathBuf;

use anyhow::Context;
use wirefs_server::watch::Control;

const ROOT_STATE: &str = "/var/lib/wirefs";

#[derive(clap::Args)]
pub struct State {
    /// The server's state folder [default: /var/lib/wirefs for root, else ~/.local/state/wirefs]
    #[arg(long = "state", value_name = "DIR")]
    folder: Option<PathBuf>,
}

impl State {
    pub fn folder(&self) -> anyhow::Result<PathBuf> {
        if let Some(folder) = &self.folder {
            return Ok(folder.clone());
        }
        if rustix::process::geteuid().is_root() {
            return Ok(ROOT_STATE.into());
        }
        let named = std::env::var_os("XDG_STATE_HOME").map(PathBuf::from);
        let base = named
            .filter(|folder| folder.is_absolute())
            .or_else(|| Some(std::env::home_dir()?.join(".local/state")))
            .context("this user has no home folder: name a state folder with --state")?;
        Ok(base.join("wirefs"))
    }

    pub fn connect(&self) -> anyhow::Result<Control> {
        Ok(Control::connect(&self.folder()?)?)
    }
}
