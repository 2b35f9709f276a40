//! Where each byte of a file lies under a files layout (RFC 8881 §13.4).

use wirefs_proto::nfs4::{FilesLayout, layout_util};

/// The borders between a file's stripe units.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Units {
    origin: u64,
    bytes: u64,
}

impl Units {
    /// How many bytes from `offset` on lie in the same unit.
    pub fn rest(self, offset: u64) -> usize {
        let to_origin = || self.origin - offset;
        offset.checked_sub(self.origin).map_or_else(to_origin, |at| self.bytes - at % self.bytes)
            as usize
    }
}

pub(super) struct Pattern {
    pub units: Units,
    first_stripe: u64,
    is_dense: bool,
    handles: usize,
}

/// Where one byte is.
#[derive(Debug, PartialEq)]
pub(super) struct Position {
    /// In the device's list of servers.
    pub server: usize,
    /// In the layout's list of handles. `None` stands for the metadata server's handle.
    pub handle: Option<usize>,
    pub offset: u64,
}

impl Pattern {
    /// `None` if the layout does not fit a device with these `stripes` over so many `servers`.
    pub fn new(layout: &FilesLayout<'_>, stripes: &[u32], servers: usize) -> Option<Self> {
        let bytes = u64::from(layout.util & layout_util::STRIPE_UNIT_MASK);
        let (is_dense, handles) = (layout.util & layout_util::DENSE != 0, layout.handles.len());
        let has_its_handles =
            if is_dense { handles == stripes.len() } else { handles <= 1 || handles == servers };
        let is_sound = bytes > 0
            && has_its_handles
            && !stripes.is_empty()
            && stripes.iter().all(|&server| (server as usize) < servers);
        let units = Units { origin: layout.pattern_offset, bytes };
        is_sound.then_some(Self {
            units,
            first_stripe: layout.first_stripe.into(),
            is_dense,
            handles,
        })
    }

    /// `None` before the pattern starts.
    pub fn locate(&self, stripes: &[u32], offset: u64) -> Option<Position> {
        let (relative, count) = (offset.checked_sub(self.units.origin)?, stripes.len() as u64);
        let (unit, within) = (relative / self.units.bytes, relative % self.units.bytes);
        let stripe = ((unit + self.first_stripe) % count) as usize;
        let server = stripes[stripe] as usize;
        let (handle, offset) = match (self.is_dense, self.handles) {
            (true, _) => (Some(stripe), unit / count * self.units.bytes + within),
            (false, 0) => (None, offset),
            (false, 1) => (Some(0), offset),
            (false, _) => (Some(server), offset),
        };
        Some(Position { server, handle, offset })
    }
}

#[cfg(test)]
mod tests {
    use wirefs_proto::nfs4::List;

    use super::*;

    /// The device of the examples in §13.4.2 and §13.4.3.
    const STRIPES: [u32; 4] = [2, 0, 1, 0];

    fn pattern(util: u32, handles: usize, stripes: &[u32]) -> Option<Pattern> {
        let mut storage = Vec::new();
        let handles = List::new(&mut storage, &vec![&b"h"[..]; handles]);
        let layout =
            FilesLayout { device: [0; 16], util, first_stripe: 2, pattern_offset: 1000, handles };
        Pattern::new(&layout, stripes, 3)
    }

    fn first_units(pattern: &Pattern) -> Vec<(usize, Option<usize>, u64)> {
        let locate = |unit: u64| pattern.locate(&STRIPES, 1000 + unit * 64 + 5).unwrap();
        (0..5).map(locate).map(|at| (at.server, at.handle, at.offset)).collect()
    }

    #[test]
    fn sparse_packing_keeps_offsets_and_has_a_handle_for_each_server() {
        let wanted = [(1, 1005), (0, 1069), (2, 1133), (0, 1197), (1, 1261)];
        let found = |handles| first_units(&pattern(64, handles, &STRIPES).unwrap());
        assert_eq!(found(3), wanted.map(|(server, at)| (server, Some(server), at)));
        assert_eq!(found(1), wanted.map(|(server, at)| (server, Some(0), at)));
        assert_eq!(found(0), wanted.map(|(server, at)| (server, None, at)));
    }

    #[test]
    fn dense_packing_leaves_no_gaps_and_has_a_handle_for_each_stripe() {
        let dense = pattern(64 | layout_util::DENSE, 4, &STRIPES).unwrap();
        let wanted = [(1, 2, 5), (0, 3, 5), (2, 0, 5), (0, 1, 5), (1, 2, 69)];
        assert_eq!(first_units(&dense), wanted.map(|(to, handle, at)| (to, Some(handle), at)));
        assert_eq!(dense.locate(&STRIPES, 999), None);
        assert_eq!([990, 1000, 1063].map(|offset| dense.units.rest(offset)), [10, 64, 1]);
    }

    #[test]
    fn a_layout_that_does_not_fit_its_device_is_refused() {
        assert!(pattern(0, 1, &STRIPES).is_none());
        assert!(pattern(64, 2, &STRIPES).is_none());
        assert!(pattern(64 | layout_util::DENSE, 3, &STRIPES).is_none());
        assert!(pattern(64, 1, &[]).is_none() && pattern(64, 1, &[3]).is_none());
    }
}
