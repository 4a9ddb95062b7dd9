//! The `BlockDevice` trait of `rmi`, and some devices. Programs use it through the `rmi` crate.

pub mod block;
