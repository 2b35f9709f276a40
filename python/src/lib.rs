//! `wirefs._native`: the client library as calls that Python starts, and then waits for.
//!
//! Every call is a task on a runtime of the process's own. No task ever takes the GIL.

mod batch;
mod buffer;
mod call;
mod fault;
mod file;
mod info;
mod process;
mod reading;
mod server;
mod writing;

#[pyo3::pymodule]
mod _native {
    #[pymodule_export]
    use crate::buffer::Blank;
    #[pymodule_export]
    use crate::call::{Bell, Call};
    #[pymodule_export]
    use crate::file::File;
    #[pymodule_export]
    use crate::process::disconnect_all;
    #[pymodule_export]
    use crate::server::Server;

    #[pymodule_init]
    fn init(_module: &pyo3::Bound<'_, pyo3::types::PyModule>) -> pyo3::PyResult<()> {
        crate::process::disconnect_at_exit();
        Ok(())
    }
}
