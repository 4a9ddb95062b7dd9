//! Which entry of a port's GID table a link uses.

use std::net::{IpAddr, Ipv6Addr};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Gid {
    pub(super) index: u8,
    pub(super) bytes: [u8; 16],
    /// RoCE v2, which is the one that crosses routers.
    pub(super) is_v2: bool,
}

impl Gid {
    pub(super) fn ip(&self) -> IpAddr {
        Ipv6Addr::from(self.bytes).to_canonical()
    }

    fn is_link_local(&self) -> bool {
        match self.ip() {
            IpAddr::V4(ip) => ip.is_link_local(),
            IpAddr::V6(ip) => ip.is_unicast_link_local(),
        }
    }
}

/// The v2 entry of the local address. Failing that a v2 entry wins, then one of the local address,
/// then a routable one, then one of the local address's family, and then the first.
pub(super) fn choose(table: &[Gid], local: IpAddr) -> Option<Gid> {
    let rank = |gid: &Gid| {
        (
            !gid.is_v2,
            gid.ip() != local,
            gid.is_link_local(),
            gid.ip().is_ipv4() != local.is_ipv4(),
            gid.index,
        )
    };
    table
        .iter()
        .copied()
        .filter(|gid| gid.bytes != [0; 16])
        .min_by_key(rank)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn chosen(table: &[(u8, &str, bool)], local: &str) -> Option<u8> {
        let gid = |&(index, ip, is_v2): &(u8, &str, bool)| Gid {
            index,
            bytes: ip.parse::<Ipv6Addr>().unwrap().octets(),
            is_v2,
        };
        choose(
            &Vec::from_iter(table.iter().map(gid)),
            local.parse().unwrap(),
        )
        .map(|gid| gid.index)
    }

    #[test]
    fn the_routable_v2_entry_of_the_local_address_wins() {
        let _limit = rmi_testkit::time_limit();
        let with_gaps = [
            (0, "fe80::1", false),
            (1, "fe80::1", true),
            (2, "::", true),
            (4, "::ffff:10.0.0.1", false),
            (5, "::ffff:10.0.0.1", true),
            (8, "2001:db8::1", true),
            (12, "::ffff:10.0.1.1", false),
            (13, "::ffff:10.0.1.1", true),
        ];
        assert_eq!(chosen(&with_gaps, "10.0.1.1"), Some(13));
        assert_eq!(chosen(&with_gaps, "2001:db8::1"), Some(8));
        assert_eq!(chosen(&with_gaps, "127.0.0.1"), Some(5));
        assert_eq!(chosen(&with_gaps, "::1"), Some(8));
        let ipv6_only = [
            (0, "fe80::1", false),
            (1, "fe80::1", true),
            (2, "fd00::1", false),
            (3, "fd00::1", true),
        ];
        assert_eq!(chosen(&ipv6_only, "127.0.0.1"), Some(3));
        assert_eq!(chosen(&ipv6_only[..2], "10.0.0.1"), Some(1));
        assert_eq!(
            chosen(
                &[(0, "fe80::1", false), (1, "::ffff:10.0.0.1", false)],
                "10.0.0.1"
            ),
            Some(1)
        );
        assert_eq!(chosen(&[(0, "::", true)], "10.0.0.1"), None);
    }
}
