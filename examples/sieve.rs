//! The prime sieve: a chain of threads, each of which drops the multiples of its first number.

use rmi::sync::spsc::{self, Receiver};

const LIMIT: u32 = 10_000;

/// Returns how many primes `input` has.
fn filter(mut input: Receiver<u32>) -> usize {
    let Ok(prime) = input.recv() else {
        return 0;
    };
    let (mut output, rest) = spsc::bounded(64);
    let next = rmi::spawn(move || filter(rest));
    for number in input.iter().filter(|it| !it.is_multiple_of(prime)) {
        output.send(number).unwrap();
    }
    drop(output);
    1 + next.join().unwrap()
}

fn main() -> Result<(), rmi::Error> {
    let primes = rmi::Runtime::new()?.block_on(|| {
        let (mut numbers, input) = spsc::bounded(64);
        rmi::spawn(move || (2..=LIMIT).try_for_each(|number| numbers.send(number)));
        filter(input)
    });
    println!("{primes} primes up to {LIMIT}");
    Ok(())
}
