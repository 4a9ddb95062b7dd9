//! Scatter lists and pooled buffers.

use std::io::{IoSlice, IoSliceMut};

use proptest::prelude::*;
use rmi::io::{Bufs, BufsMut, IoBuf};

use crate::support::*;

fn segments() -> impl Strategy<Value = Vec<Vec<u8>>> {
    prop::collection::vec(prop::collection::vec(any::<u8>(), 0..9), 0..7)
}

proptest! {
    #[test]
    fn a_list_splits_as_its_concatenation_does(parts in segments(), cuts: [prop::sample::Index; 2]) {
        let _limit = time_limit();
        let slices: Vec<_> = parts.iter().map(|part| IoSlice::new(part)).collect();
        let whole = parts.concat();
        let end = cuts[0].index(whole.len() + 1);
        let start = cuts[1].index(end + 1);
        let (front, back) = Bufs::from(&slices).split_at(end);
        let (first, middle) = front.split_at(start);
        prop_assert_eq!(first.to_vec(), &whole[..start]);
        prop_assert_eq!(middle.to_vec(), &whole[start..end]);
        prop_assert_eq!(back.to_vec(), &whole[end..]);
        prop_assert!(middle.iter().all(|segment| !segment.is_empty()));
        prop_assert_eq!(middle.as_slice().is_some(), middle.iter().count() <= 1);
    }

    #[test]
    fn chunks_end_at_multiples_and_reach_each_byte_once(
        mut parts in segments(), offset in 0u64..50, size in 1usize..12
    ) {
        let _limit = time_limit();
        let mut slices: Vec<_> = parts.iter_mut().map(|part| IoSliceMut::new(part)).collect();
        for (at, mut chunk) in BufsMut::from(&mut slices).chunks_at(offset, size) {
            prop_assert!(!chunk.is_empty() && at as usize % size + chunk.len() <= size);
            prop_assert!(at == offset || (at as usize).is_multiple_of(size));
            chunk.copy_from_slice(&Vec::from_iter((at as u8..).take(chunk.len())));
        }
        let whole = parts.concat();
        prop_assert_eq!(&whole, &Vec::from_iter((offset as u8..).take(whole.len())));
    }

    #[test]
    fn lists_of_different_shapes_copy_to_each_other(parts in segments(), size in 1usize..12) {
        let _limit = time_limit();
        let from: Vec<_> = parts.iter().map(|part| IoSlice::new(part)).collect();
        let mut copy = vec![0; parts.concat().len()];
        let mut into: Vec<_> = copy.chunks_mut(size).map(IoSliceMut::new).collect();
        BufsMut::from(&mut into).copy_from((&from).into());
        prop_assert_eq!(copy, parts.concat());
    }
}

#[test]
fn misuse_of_a_list_panics_with_the_numbers() {
    let _limit = time_limit();
    let bufs = Bufs::from(b"four");
    assert_mentions(panic_of(|| bufs.split_at(5)), &["4 bytes", "5"]);
    assert_mentions(
        panic_of(|| bufs.copy_to_slice(&mut [0; 3])),
        &["4 bytes", "3 bytes"],
    );
    assert_mentions(panic_of(|| bufs.chunks(0).count()), &["at least 1"]);
}

#[test]
fn a_new_buffer_is_aligned_and_zeroed_whatever_it_held() {
    let check = || {
        for len in [0, 1, 4096, 4097, 1 << 20, 2 << 20, (32 << 20) + 1] {
            for _ in 0..2 {
                let mut buffer = IoBuf::new(len);
                assert!(buffer.as_ptr().addr().is_multiple_of(IoBuf::ALIGNMENT));
                assert!(*buffer == vec![0; len]);
                buffer.fill(0xFF);
            }
        }
    };
    run(1, check);
    let _limit = time_limit();
    check();
}

#[test]
fn live_buffers_never_overlap_when_they_are_freed_elsewhere() {
    run(2, || {
        let (sender, receiver) = rmi::sync::queue::bounded::<(u8, IoBuf)>(700);
        let checker = rmi::spawn_on(1, move || {
            let is_intact = |(mark, buffer): &(u8, IoBuf)| **buffer == vec![*mark; buffer.len()];
            receiver.iter().filter(is_intact).count()
        });
        for index in 0..5000 {
            let mut buffer = IoBuf::try_unzeroed(100 + index % 3 * 5000).unwrap();
            buffer.fill(index as u8);
            sender.send((index as u8, buffer)).unwrap();
        }
        drop(sender);
        assert_eq!(checker.join().unwrap(), 5000);
    });
}

#[test]
fn a_buffer_that_cannot_be_had_is_an_error() {
    let _limit = time_limit();
    for len in [usize::MAX, 1 << 60] {
        let error = IoBuf::try_new(len).unwrap_err();
        assert_eq!(error.kind(), std::io::ErrorKind::OutOfMemory);
        assert_mentions(error, &[&len.to_string()]);
    }
}
