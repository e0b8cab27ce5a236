//! SHA-256 hashing of byte slices, readers and writers.

use sha2::{Digest, Sha256};
use std::io::{self, BufReader, Read, Write};

const BUFFER_BYTES: usize = 256 << 10;

pub struct HashingStream<T> {
    inner: T,
    hasher: Sha256,
}

impl<T> HashingStream<T> {
    pub fn new(inner: T) -> Self {
        Self { inner, hasher: Sha256::new() }
    }

    pub fn finalize_hash(self) -> (T, String) {
        (self.inner, hex::encode(self.hasher.finalize()))
    }
}

impl<R: Read> Read for HashingStream<R> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        self.inner.read(buffer).inspect(|&length| self.hasher.update(&buffer[..length]))
    }
}

impl<W: Write> Write for HashingStream<W> {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.inner.write(bytes).inspect(|&length| self.hasher.update(&bytes[..length]))
    }

    fn flush(&mut self) -> io::Result<()> {
        self.inner.flush()
    }
}

pub fn create_buffered_reader<R: Read>(reader: R, length: u64) -> BufReader<R> {
    BufReader::with_capacity(length.clamp(1, BUFFER_BYTES as u64) as usize, reader)
}

pub fn compute_sha256(reader: impl Read, length: u64) -> io::Result<String> {
    let mut hashing_stream = HashingStream::new(io::sink());
    io::copy(&mut create_buffered_reader(reader, length), &mut hashing_stream)?;
    Ok(hashing_stream.finalize_hash().1)
}

pub fn hash_bytes(bytes: &[u8]) -> String {
    hex::encode(Sha256::digest(bytes))
}
