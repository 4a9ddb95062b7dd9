//! `rmi serve` as a process.

mod access;
mod clients;
mod command_line;
mod durability;
mod exhaustion;
mod exports;
mod images;
mod served;
mod sparse;
mod tls;
mod vms;
