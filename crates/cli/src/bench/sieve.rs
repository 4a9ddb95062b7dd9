//! The prime sieve, as a user would write it: one `recv`, one `%` and one `send` for each number,
//! and a plain `spawn` for each filter.

use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;

use crossbeam_utils::CachePadded;

pub struct Sieve {
    pub limit: u64,
    pub filters: usize,
    pub capacity: usize,
    /// The latest number to enter the chain, and the latest to leave it.
    pub progress: [CachePadded<AtomicU64>; 2],
}

/// The same program over either kind of queue.
macro_rules! sieve_over {
    ($queue:ident) => {
        #[allow(unused_mut, reason = "only spsc ends need it")]
        pub mod $queue {
            use super::{Arc, Relaxed, Sieve};
            use rmi::sync::$queue::{Receiver, bounded};

            /// Returns the number of filters' primes and survivors.
            pub fn run(sieve: Arc<Sieve>) -> u64 {
                let (mut numbers, input) = bounded(sieve.capacity);
                let chain = rmi::spawn({
                    let sieve = Arc::clone(&sieve);
                    move || filter(input, sieve.filters, sieve)
                });
                for number in 2..=sieve.limit {
                    sieve.progress[0].store(number, Relaxed);
                    numbers.send(number).expect("the first filter is running");
                }
                drop(numbers);
                chain.join().expect("no filter fails")
            }

            fn filter(mut input: Receiver<u64>, filters_left: usize, sieve: Arc<Sieve>) -> u64 {
                if filters_left == 0 {
                    let note = |survivor: &u64| sieve.progress[1].store(*survivor, Relaxed);
                    return input.iter().inspect(note).count() as u64;
                }
                let Ok(prime) = input.recv() else {
                    return 0;
                };
                let (mut output, next_input) = bounded(sieve.capacity);
                let next = rmi::spawn(move || filter(next_input, filters_left - 1, sieve));
                for number in input {
                    if !number.is_multiple_of(prime) {
                        output.send(number).expect("the next filter is running");
                    }
                }
                drop(output);
                1 + next.join().expect("no filter fails")
            }
        }
    };
}

sieve_over!(spsc);
sieve_over!(queue);
