//! Tells the items of a fan-out without `.key` apart, so that `keep` gives none another's result.

use crate::types::Hash;
use serde::Serialize;
use std::{io, marker::PhantomData};

/// A larger item may hold what all of them share, which would be hashed once for each.
const MOST_BYTES: usize = 4096;

/// Method lookup finds this type's `digest` for an item that is `Serialize`, and otherwise goes on to
/// [`Opaque`]'s.
pub struct ItemProbe<T>(PhantomData<T>);

impl ItemProbe<()> {
    pub(super) const NONE: Self = Self(PhantomData);

    /// The probe for this item's type.
    pub fn of<T>(self, _: &T) -> ItemProbe<T> {
        ItemProbe(PhantomData)
    }
}

impl<T: Serialize> ItemProbe<T> {
    /// Gives 0 for an item that is too large.
    pub fn digest(&self, item: &T) -> u32 {
        let fits = serde_json::to_writer(Room(MOST_BYTES), item).is_ok();
        fits.then(|| Hash::of(item).ok()).flatten().map_or(0, |hash| (hash.short() as u32).max(1))
    }
}

impl<T> std::ops::Deref for ItemProbe<T> {
    type Target = Opaque;

    fn deref(&self) -> &Opaque {
        &Opaque
    }
}

/// An item that cannot be serialized.
pub struct Opaque;

impl Opaque {
    /// Nothing is known of it.
    pub fn digest<T>(&self, _: &T) -> u32 {
        0
    }
}

/// Takes so many more bytes, and keeps none.
struct Room(usize);

impl io::Write for Room {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.0 = self.0.checked_sub(bytes.len()).ok_or(io::ErrorKind::StorageFull)?;
        Ok(bytes.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}
