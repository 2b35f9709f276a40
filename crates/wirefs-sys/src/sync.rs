//! Locks that say who shares them, so that [`Costs`](crate::costs::Costs) can count those that
//! all cores contend for. None is poisoned: a panic ends the process.

use std::sync::{self, MutexGuard, PoisonError, RwLockReadGuard, RwLockWriteGuard};

use crate::costs::count_shared_lock;

/// A mutex that any core may want. Taking it is counted.
#[derive(Debug, Default)]
pub struct SharedMutex<T>(sync::Mutex<T>);

impl<T> SharedMutex<T> {
    pub const fn new(value: T) -> Self {
        Self(sync::Mutex::new(value))
    }

    #[inline]
    pub fn lock(&self) -> MutexGuard<'_, T> {
        count_shared_lock();
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

/// A reader-writer lock that any core may want. Readers write its cache line, so they count too.
#[derive(Debug, Default)]
pub struct SharedRwLock<T>(sync::RwLock<T>);

impl<T> SharedRwLock<T> {
    pub const fn new(value: T) -> Self {
        Self(sync::RwLock::new(value))
    }

    #[inline]
    pub fn read(&self) -> RwLockReadGuard<'_, T> {
        count_shared_lock();
        self.0.read().unwrap_or_else(PoisonError::into_inner)
    }

    #[inline]
    pub fn write(&self) -> RwLockWriteGuard<'_, T> {
        count_shared_lock();
        self.0.write().unwrap_or_else(PoisonError::into_inner)
    }
}

/// A mutex of one loop and its workers, or of one request at a time, on cache lines of its own.
#[derive(Debug, Default)]
#[repr(align(128))]
pub struct LocalMutex<T>(sync::Mutex<T>);

impl<T> LocalMutex<T> {
    pub const fn new(value: T) -> Self {
        Self(sync::Mutex::new(value))
    }

    #[inline]
    pub fn try_lock(&self) -> Option<MutexGuard<'_, T>> {
        self.0.try_lock().ok()
    }

    #[inline]
    pub fn lock(&self) -> MutexGuard<'_, T> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }
}
