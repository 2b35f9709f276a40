//! What the two ends tell each other as they connect (RFC 8797).

/// The format identifier and its version.
const PREFIX: [u8; 5] = [0xf6, 0xab, 0x0e, 0x18, 1];
const UNIT_BYTES: usize = 1024;
/// The R flag.
const REMOTE_INVALIDATION: u8 = 1;

/// Other layers may put their own bytes before and after ours (RFC 8797 §5.2).
fn find_ours(private_data: &[u8]) -> Option<&[u8]> {
    private_data.windows(8).find(|window| window.starts_with(&PREFIX))
}

/// Whether a client lets a reply invalidate one of its call's keys (RFC 8797 §4.1).
pub fn allows_invalidation(private_data: &[u8]) -> bool {
    find_ours(private_data).is_some_and(|ours| ours[5] & REMOTE_INVALIDATION != 0)
}

/// The longest Sends that one end makes and takes, transport header included.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct InlineSizes {
    pub send_bytes: usize,
    pub receive_bytes: usize,
}

impl InlineSizes {
    /// A peer that says nothing that we know has the protocol's default (RFC 8797 §5.1).
    pub fn decode(private_data: &[u8]) -> Self {
        let ours = find_ours(private_data);
        let bytes = |at: usize| (ours.map_or(0, |ours| usize::from(ours[at])) + 1) * UNIT_BYTES;
        Self { send_bytes: bytes(6), receive_bytes: bytes(7) }
    }

    /// Sizes round down to whole KiB, from 1 to 256. Remote invalidation is not offered, since
    /// the keys that user space gets cannot be invalidated by a peer.
    pub fn encode(self) -> [u8; 8] {
        self.encode_as_server(false)
    }

    /// The same for a server, which may say that it will invalidate its client's keys.
    pub fn encode_as_server(self, invalidates: bool) -> [u8; 8] {
        let units = |bytes: usize| ((bytes / UNIT_BYTES).clamp(1, 256) - 1) as u8;
        let [a, b, c, d, version] = PREFIX;
        let flags = if invalidates { REMOTE_INVALIDATION } else { 0 };
        [a, b, c, d, version, flags, units(self.send_bytes), units(self.receive_bytes)]
    }

    /// Our thresholds on a connection with `peer` (RFC 8797 §4.2).
    pub fn agree(self, peer: Self) -> Self {
        Self {
            send_bytes: self.send_bytes.min(peer.receive_bytes),
            receive_bytes: self.receive_bytes.min(peer.send_bytes),
        }
    }
}
