//! `wirefs selftest`.

#[derive(clap::Args)]
pub struct Arguments {
    /// A host that runs `wirefs agent`, as HOST or HOST:PORT. Without it, each RDMA address of this
    /// host is tested against itself
    peer: Option<String>,
}

impl Arguments {
    pub fn run(self) -> anyhow::Result<()> {
        let has_passed = wirefs_doctor::self_test(self.peer.as_deref(), &mut std::io::stdout())?;
        anyhow::ensure!(
            has_passed,
            "the self-test failed; the lines above are fit for a bug report"
        );
        Ok(())
    }
}
