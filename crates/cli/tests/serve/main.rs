//! `rmi serve` as a process.

mod clients;
mod command_line;
mod durability;
mod exhaustion;
mod served;
