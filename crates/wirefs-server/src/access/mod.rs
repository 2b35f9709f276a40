//! Who may use which export, and as whom.
