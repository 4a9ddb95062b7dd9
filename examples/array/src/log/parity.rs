//! Reed-Solomon parity. The first shard of parity is the XOR of the data, and the second is RAID-6's Q.

use std::sync::LazyLock;

use rusty_erasure::{Coder, Matrix};

use crate::shape::PAGE;

/// For 1 or 2 shards of parity, and 1 to 4 of data.
static CODERS: LazyLock<[[Coder; 4]; 2]> = LazyLock::new(|| {
    let coder = |data, parity| Matrix::reed_solomon(data, parity).and_then(rusty_erasure::coder);
    [1, 2].map(|parity| [1, 2, 3, 4].map(|data| coder(data, parity).expect("such a code exists")))
});

/// Computes the shards of parity. All shards have one length.
pub fn encode(data: &[&[u8]], parity: &mut [&mut [u8]]) {
    let coder = &CODERS[parity.len() - 1][data.len() - 1];
    coder
        .encode(data, parity)
        .expect("the shards have one length");
}

/// A row's content, from its pages that are not `None`. `None` unless there are `data` of those.
pub fn decode(data: usize, pages: &[Option<&[u8]>]) -> Option<Vec<u8>> {
    let (mut content, mut missing, mut rebuilt) = (vec![0; data * PAGE], Vec::new(), Vec::new());
    for (shard, into) in content.chunks_mut(PAGE).enumerate() {
        match pages[shard] {
            Some(page) => into.copy_from_slice(page),
            None => {
                missing.push(shard);
                rebuilt.push(into);
            }
        }
    }
    if !missing.is_empty() {
        CODERS[pages.len() - data - 1][data - 1]
            .recover(pages, &missing, &mut rebuilt)
            .ok()?;
    }
    Some(content)
}

/// Like [`decode`], when some pages may be wrong. It leaves out more and more of them, until `is_right` accepts the content.
pub fn solve(
    data: usize,
    pages: &[Option<&[u8]>],
    is_right: impl Fn(&[u8]) -> bool,
) -> Option<Vec<u8>> {
    let is_usable = |chosen: &u32| {
        chosen.count_ones() as usize == data
            && (0..pages.len()).all(|it| chosen >> it & 1 == 0 || pages[it].is_some())
    };
    (0..1u32 << pages.len())
        .filter(is_usable)
        .find_map(|chosen| {
            let only =
                |(shard, page): (usize, &Option<_>)| page.filter(|_| chosen >> shard & 1 == 1);
            decode(data, &Vec::from_iter(pages.iter().enumerate().map(only)))
                .filter(|it| is_right(it))
        })
}

#[cfg(test)]
mod tests {
    use super::*;

    fn row(data: usize, parity: usize) -> Vec<Vec<u8>> {
        let mut random = fastrand::Rng::with_seed(1);
        let mut pages = Vec::from_iter(
            (0..data + parity).map(|_| Vec::from_iter((0..PAGE).map(|_| random.u8(..)))),
        );
        let (content, rest) = pages.split_at_mut(data);
        encode(
            &Vec::from_iter(content.iter().map(|it| &it[..])),
            &mut Vec::from_iter(rest.iter_mut().map(|it| &mut it[..])),
        );
        pages
    }

    #[test]
    fn the_parity_is_that_of_raid_6() {
        let double = |byte: u8| byte << 1 ^ if byte >= 128 { 0x1D } else { 0 };
        for data in 1..=4 {
            let pages = row(data, 2);
            for at in 0..PAGE {
                let column = pages[..data].iter().rev().map(|page| page[at]);
                let expected = column.fold([0, 0], |[p, q], byte| [p ^ byte, double(q) ^ byte]);
                assert_eq!([pages[data][at], pages[data + 1][at]], expected);
            }
        }
    }

    #[test]
    fn a_row_survives_as_many_missing_or_wrong_pages_as_it_has_parity() {
        for (data, parity) in [(1, 1), (2, 1), (2, 2), (3, 2), (4, 2)] {
            let (pages, wrong) = (row(data, parity), vec![7; PAGE]);
            let content = pages[..data].concat();
            for harmed in 0..1u32 << pages.len() {
                let harm = |(shard, page): (usize, _)| match (harmed >> shard & 1, shard % 2) {
                    (0, _) => Some(Vec::as_slice(page)),
                    (_, side) => (side == 0).then_some(&wrong[..]),
                };
                let solved = solve(
                    data,
                    &Vec::from_iter(pages.iter().enumerate().map(harm)),
                    |it| it == content,
                );
                assert_eq!(solved.is_some(), harmed.count_ones() as usize <= parity);
            }
        }
    }
}
