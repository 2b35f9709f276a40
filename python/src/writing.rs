//! Writing from Python's memory, and behind it.

use tokio::task::JoinSet;
use wirefs_client::Buffer;

use crate::buffer::Span;
use crate::fault::{Fault, Result};
use crate::reading::Source;

/// How many writes of one file are in flight. Each holds up to 1 MiB.
const WRITES_IN_FLIGHT: usize = 16;

/// The writes that the server has not answered. After one has failed, everything does.
#[derive(Default)]
pub struct Behind {
    writes: JoinSet<wirefs_client::Result<()>>,
    /// Where a write would start that follows the last.
    expected: u64,
    fault: Option<Fault>,
}

impl Behind {
    /// Returns once all of `span` has been copied.
    pub async fn write(&mut self, to: &Source, span: &Span, offset: u64) -> Result<()> {
        // Writes in flight land in any order, so one that may overlap them waits.
        self.settle(if offset == self.expected { WRITES_IN_FLIGHT } else { 0 }).await?;
        for start in (0..span.len()).step_by(Buffer::MAX_LEN) {
            self.settle(WRITES_IN_FLIGHT - 1).await?;
            let mut buffer = to.client.buffer(Buffer::MAX_LEN.min(span.len() - start))?;
            span.copy_to(start, &mut buffer)?;
            let (file, at) = (to.file.clone(), offset.saturating_add(start as u64));
            self.expected = at.saturating_add(buffer.len() as u64);
            self.writes.spawn(async move { file.write_at(buffer, at).await });
        }
        Ok(())
    }

    /// Waits until at most `most` writes are in flight.
    pub async fn settle(&mut self, most: usize) -> Result<()> {
        while self.writes.len() > most
            && let Some(write) = self.writes.join_next().await
        {
            let fault = write.map_err(Fault::from).and_then(|write| Ok(write?)).err();
            self.fault = self.fault.take().or(fault);
        }
        self.fault.clone().map_or(Ok(()), Err)
    }
}
