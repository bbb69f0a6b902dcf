use std::sync::Arc;

use parking_lot::RwLock;

/// A value that is replaced while it is in use. Clones share it.
pub struct Renewable<T>(Arc<RwLock<Arc<T>>>);

impl<T> Renewable<T> {
    pub fn new(value: T) -> Self {
        Self(Arc::new(RwLock::new(Arc::new(value))))
    }

    pub fn current(&self) -> Arc<T> {
        self.0.read().clone()
    }

    pub fn renew(&self, value: impl Into<Arc<T>>) {
        *self.0.write() = value.into();
    }
}

impl<T> Clone for Renewable<T> {
    fn clone(&self) -> Self {
        Self(self.0.clone())
    }
}

impl<T: Default> Default for Renewable<T> {
    fn default() -> Self {
        Self::new(T::default())
    }
}
