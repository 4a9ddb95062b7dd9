//! `rmi serve` as a process.

mod access;
mod clients;
mod command_line;
mod durability;
mod exhaustion;
mod images;
mod served;
