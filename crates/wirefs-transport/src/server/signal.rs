//! An event that suspended calls wait for, such as a returned delegation or a freed lock.

use std::sync::Arc;

use tokio::sync::SetOnce;

/// It is raised once and stays so, also for a call that starts to wait later.
#[derive(Clone, Debug, Default)]
pub struct Signal(Arc<SetOnce<()>>);

impl Signal {
    /// Resumes every call that waits for it. Any thread may do this, under any lock.
    pub fn raise(&self) {
        let _ = self.0.set(());
    }

    pub fn is_raised(&self) -> bool {
        self.0.initialized()
    }

    pub(super) async fn raised(&self) {
        self.0.wait().await;
    }
}

/// A signal equals only its clones.
impl PartialEq for Signal {
    fn eq(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.0, &other.0)
    }
}

impl Eq for Signal {}
