//! The hash of all that is stored or compared between hosts: XXH64 with a seed of 0, which no release may change.

use xxhash_rust::xxh64::Xxh64;

/// A number is fed as 8 little-endian bytes, and bytes follow their length.
pub struct Digest(Xxh64);

impl Digest {
    pub fn new() -> Self {
        Self(Xxh64::new(0))
    }

    pub fn number(mut self, number: u64) -> Self {
        self.0.update(&number.to_le_bytes());
        self
    }

    pub fn bytes(mut self, bytes: impl AsRef<[u8]>) -> Self {
        self = self.number(bytes.as_ref().len() as u64);
        self.0.update(bytes.as_ref());
        self
    }

    pub fn finish(self) -> u64 {
        self.0.digest()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The values are those of the reference implementation.
    #[test]
    fn a_digest_is_xxh64_of_the_stated_bytes() {
        assert_eq!(Digest::new().finish(), 0xef46_db37_51d8_e999);
        assert_eq!(Digest::new().number(7).bytes("tp").finish(), 0xf99a_3d20_b3e8_4a26);
    }
}
