//! The command `array`, as processes with real files and sockets.

mod commands;
mod guest;
mod kills;
mod mishaps;
mod nodes;

/// Bytes that neither deduplicate nor compress. The stored pool has some, so they must never change.
fn noise(seed: &str, len: usize) -> Vec<u8> {
    let mut bytes = vec![0; len];
    blake3::Hasher::new()
        .update(seed.as_bytes())
        .finalize_xof()
        .fill(&mut bytes);
    bytes
}
