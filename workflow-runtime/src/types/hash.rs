//! Request hashes and fingerprints. Stored records depend on every byte fed in here.

use super::canonical;
use crate::types::{Error, Result};
use serde::{Deserialize, Deserializer, Serialize, Serializer, de};

/// A BLAKE3 hash.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub(crate) struct Hash(pub [u8; 32]);

// As one string of bytes: the derive would take them one by one.
impl Serialize for Hash {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.serialize_bytes(&self.0)
    }
}

impl<'de> Deserialize<'de> for Hash {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        // JSON has no bytes to lend.
        if deserializer.is_human_readable() {
            return Deserialize::deserialize(deserializer).map(Self);
        }
        <&[u8]>::deserialize(deserializer)?.try_into().map(Self).map_err(de::Error::custom)
    }
}

impl Hash {
    /// The hash of a value, whatever the order of its maps and fields.
    pub fn of(value: &(impl Serialize + ?Sized)) -> Result<Self> {
        let mut bytes = Vec::with_capacity(512);
        canonical::encode(value, &mut bytes).map_err(Error::invalid)?;
        Ok(Self::of_bytes(&bytes))
    }

    pub fn of_bytes(bytes: &[u8]) -> Self {
        Self(blake3::hash(bytes).into())
    }

    /// The hashes of `start` with each of two endings. It reads `start` only once.
    pub fn of_both(start: &[u8], endings: [&[u8]; 2]) -> [Self; 2] {
        if start.len() < 4096 {
            // A hasher is large, so copying one costs more than hashing this much again.
            let mut bytes = Vec::with_capacity(start.len() + 128);
            bytes.extend_from_slice(start);
            return endings.map(|ending| {
                bytes.truncate(start.len());
                bytes.extend_from_slice(ending);
                Self::of_bytes(&bytes)
            });
        }
        let mut hasher = blake3::Hasher::new();
        hasher.update(start);
        endings.map(|ending| Self(hasher.clone().update(ending).finalize().into()))
    }

    /// The next link of a chain.
    pub fn then(self, parts: &[&[u8]]) -> Self {
        let mut hasher = blake3::Hasher::new_keyed(&self.0);
        for part in parts {
            hasher.update(&(part.len() as u64).to_le_bytes()).update(part);
        }
        Self(hasher.finalize().into())
    }

    /// The first half as a number.
    pub fn digest(self) -> u128 {
        u128::from_le_bytes(std::array::from_fn(|i| self.0[i]))
    }

    /// The first quarter as a number, which is never 0.
    pub fn short(self) -> u64 {
        (self.digest() as u64).max(1)
    }

    /// The first half in hexadecimal.
    pub fn short_hex(self) -> String {
        blake3::Hash::from(self.0).to_hex()[..32].to_owned()
    }
}
