//! Python's memory, lent to tasks that run without the GIL.

#![allow(unsafe_code)]

use std::ptr;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Arc, PoisonError, RwLock};

use pyo3::buffer::PyUntypedBuffer;
use pyo3::exceptions::{PyTypeError, PyValueError};
use pyo3::prelude::*;
use pyo3::types::{PyBytes, PySlice};

use crate::fault::{Fault, Result};

/// A `bytes` object that is still to be filled, which saves zeroing it and a copy.
#[pyclass(frozen, module = "wirefs._native")]
pub struct Blank {
    bytes: Py<PyBytes>,
    is_finished: AtomicBool,
}

#[pymethods]
impl Blank {
    #[new]
    fn new(py: Python<'_>, len: isize) -> PyResult<Self> {
        // SAFETY: with a null pointer this only allocates. It returns a new reference or an error.
        let bytes = unsafe {
            Bound::from_owned_ptr_or_err(py, pyo3::ffi::PyBytes_FromStringAndSize(ptr::null(), len))
        };
        Ok(Self { bytes: bytes?.cast_into::<PyBytes>()?.unbind(), is_finished: false.into() })
    }

    /// Its first `len` bytes, which a finished call has filled.
    fn finish<'py>(&self, py: Python<'py>, len: isize) -> PyResult<Bound<'py, PyAny>> {
        self.is_finished.store(true, Relaxed);
        self.bytes.bind(py).get_item(PySlice::new(py, 0, len, 1))
    }
}

/// The tasks' side of a loan. Once the loan has ended, every copy fails.
#[derive(Clone)]
pub struct Span {
    address: Arc<RwLock<Option<usize>>>,
    len: usize,
    is_writable: bool,
}

/// Keeps the memory in place. It stays with Python, since releasing it takes the GIL.
pub struct Loan {
    pub span: Span,
    _view: PyUntypedBuffer,
}

impl Loan {
    pub fn to_read(object: &Bound<'_, PyAny>) -> PyResult<Self> {
        Self::new(PyUntypedBuffer::get(object)?, false)
    }

    pub fn to_fill(object: &Bound<'_, PyAny>) -> PyResult<Self> {
        let view = match object.cast::<Blank>().map(Bound::get) {
            Ok(blank) if !blank.is_finished.load(Relaxed) => {
                PyUntypedBuffer::get(blank.bytes.bind(object.py()))?
            }
            _ => Some(PyUntypedBuffer::get(object)?)
                .filter(|view| !view.readonly())
                .ok_or_else(|| PyTypeError::new_err("the buffer is read-only"))?,
        };
        Self::new(view, true)
    }

    fn new(view: PyUntypedBuffer, is_writable: bool) -> PyResult<Self> {
        if !view.is_c_contiguous() {
            return Err(PyValueError::new_err("the buffer is not C-contiguous"));
        }
        let address = Arc::new(RwLock::new(Some(view.buf_ptr().expose_provenance())));
        Ok(Self { span: Span { address, len: view.len_bytes(), is_writable }, _view: view })
    }
}

impl Drop for Loan {
    /// Waits for the copies under way, of a megabyte at most.
    fn drop(&mut self) {
        *self.span.address.write().unwrap_or_else(PoisonError::into_inner) = None;
    }
}

impl Span {
    pub fn len(&self) -> usize {
        self.len
    }

    fn with_part(&self, start: usize, len: usize, work: impl FnOnce(*mut u8)) -> Result<()> {
        assert!(start <= self.len && len <= self.len - start);
        let address = self.address.read().unwrap_or_else(PoisonError::into_inner);
        let address = address.ok_or_else(Fault::abandoned)?;
        if len > 0 {
            work(ptr::with_exposed_provenance_mut(address + start));
        }
        Ok(())
    }

    pub fn fill(&self, start: usize, bytes: &[u8]) -> Result<()> {
        assert!(self.is_writable);
        // SAFETY: the part lies within writable memory that the loan keeps in place. As with any
        // read that releases the GIL, the caller answers for other threads that use it meanwhile.
        self.with_part(start, bytes.len(), |to| unsafe {
            ptr::copy_nonoverlapping(bytes.as_ptr(), to, bytes.len())
        })
    }

    pub fn copy_to(&self, start: usize, bytes: &mut [u8]) -> Result<()> {
        // SAFETY: as for `fill`, and the memory is only read.
        self.with_part(start, bytes.len(), |from| unsafe {
            ptr::copy_nonoverlapping(from, bytes.as_mut_ptr(), bytes.len())
        })
    }
}
