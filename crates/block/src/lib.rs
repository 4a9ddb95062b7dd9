//! The `BlockDevice` trait of `rmi`, some devices, and an NBD server. Programs use it through the
//! `rmi` crate.

pub mod block;
pub mod nbd;
